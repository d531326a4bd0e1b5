// The segments that are offered next. Their sound and spectrograms are fetched in advance.

import { requestBlob, requestJson } from "./api.js";

const BATCH_SIZE = 12;
const SIMILAR_COUNT = 5;
const PREFETCH_COUNT = 3;

export class SegmentQueue {
  #segments = [];
  #passedIds = new Set();
  #refill = null;

  /** Return the first segment with its `audio` and `image`, or undefined if none is left. */
  async loadFirst() {
    if (!this.#segments.length) await this.#refillSegments();
    for (const segment of this.#segments.slice(0, PREFETCH_COUNT)) {
      const fetchFile = (name) => requestBlob("GET", `v1/labeling/segments/${segment.id}/${name}`);
      segment.files ??= Promise.all([fetchFile("audio"), fetchFile("spectrogram")]).catch((error) => error);
    }
    if (this.#segments.length <= PREFETCH_COUNT) this.#refillSegments().catch(() => {}); // An empty queue reports it.
    const [segment] = this.#segments;
    if (!segment) return undefined;
    const files = await segment.files;
    return files instanceof Error ? { ...segment, error: files } : { ...segment, audio: files[0], image: files[1] };
  }

  removeFirst() {
    this.#passedIds.add(this.#segments.shift().id);
  }

  prependSegments(segments) {
    const ids = new Set(segments.map(({ id }) => id));
    this.#segments = [...segments.map((segment) => ({ ...segment, files: null })), ...this.#segments.filter(({ id }) => !ids.has(id))];
  }

  /** Queue the segments most like the first right after it, and return their number. */
  async insertSimilar() {
    const [first] = this.#segments;
    const body = { count: SIMILAR_COUNT, excluded_ids: [...this.#passedIds] };
    const segments = await requestJson("POST", `v1/labeling/segments/${first.id}/similar`, { body });
    this.prependSegments([first, ...segments]);
    return segments.length;
  }

  /** Replace all but the first segment, which an older model chose. */
  async replaceUpcoming() {
    await this.#refill?.catch(() => {});
    this.#segments.splice(1);
    await this.#refillSegments();
  }

  #refillSegments() {
    const getOfferedIds = () => [...this.#passedIds, ...this.#segments.map(({ id }) => id)];
    return (this.#refill ??= requestJson("POST", "v1/labeling/suggestions", { body: { count: BATCH_SIZE, excluded_ids: getOfferedIds() } })
      .then((segments) => {
        const offeredIds = new Set(getOfferedIds());
        this.#segments.push(...segments.filter(({ id }) => !offeredIds.has(id)));
      })
      .finally(() => (this.#refill = null)));
  }
}
