// Label it: one segment after another, and retraining on the labels.

import { requestBlob, requestJson } from "./api.js";
import {
  createElement, followPlayback, formatCount, formatTime, getClickFraction, getElement, reportErrors, saveFile, setSource,
  showError, startPlayback,
} from "./dom.js";
import { SegmentQueue } from "./segment-queue.js";

const NO_LABELS = "(none)";
const BUSY_POLL_MILLISECONDS = 300;
const IDLE_POLL_MILLISECONDS = 3000;

const queue = new SegmentQueue();
const steps = []; // what Undo reverts: a segment, and its labels unless it was skipped
const counts = new Map(); // A class keeps its position, and so its key, for as long as the page is open.
const selection = new Set();
let segment, status, pollTimer, pollError;
let isBusy = false;

const formatLabels = (labels) => labels.map((label) => (label === NO_LABELS ? "none of these" : label)).join(" and ");
const listClasses = () => [...counts.keys()].filter((name) => name !== NO_LABELS);

/** Return a handler that does nothing while another runs, so that a key never labels a segment that is not yet shown. */
function runExclusively(action) {
  const reportedAction = reportErrors(action);
  return async (...parameters) => {
    if (isBusy) return;
    isBusy = getElement("segment").ariaBusy = true;
    await reportedAction(...parameters);
    isBusy = getElement("segment").ariaBusy = false;
    renderControls();
  };
}

async function showNextSegment() {
  selection.clear();
  segment = undefined;
  const audio = getElement("segment-audio");
  audio.pause();
  segment = await queue.loadFirst();
  getElement("finished").hidden = Boolean(segment);
  getElement("segment").hidden = !segment;
  if (!segment) return;
  getElement("segment-name").textContent = `${segment.file}, ${formatTime(segment.start)} to ${formatTime(segment.end)}`;
  if (segment.error) {
    for (const element of [audio, getElement("segment-image")]) element.removeAttribute("src");
    throw segment.error;
  }
  setSource(getElement("segment-image"), segment.image);
  setSource(audio, segment.audio);
  if (steps.length && !getElement("label-view").hidden) startPlayback(audio);
}

function writeLabels(target, labels, expectedLabels) {
  return requestJson("PUT", `v1/labeling/segments/${target.id}/labels`, { body: { labels, expected_labels: expectedLabels } });
}

const labelSegment = runExclusively(async (names) => {
  if (!segment || segment.error || !names.length) return;
  const labels = await writeLabels(segment, names, segment.hasConflict ? null : []).catch((error) => {
    segment.hasConflict ||= error.status === 409;
    throw error;
  });
  for (const label of labels) counts.set(label, counts.get(label) ?? 0);
  getElement("saved").textContent = `Saved: ${formatLabels(labels)}.`;
  steps.push({ segment, labels });
  queue.removeFirst();
  await Promise.all([showNextSegment(), refreshStatus()]);
});

const skipSegment = runExclusively(async () => {
  if (segment) {
    getElement("saved").textContent = "Skipped.";
    steps.push({ segment });
    queue.removeFirst();
  }
  await showNextSegment();
});

const undoStep = runExclusively(async () => {
  const step = steps.at(-1);
  if (!step) return;
  if (step.labels) {
    await writeLabels(step.segment, [], step.labels).catch((error) => {
      if (error.status === 409) steps.pop(); // Someone else's label stays.
      throw error;
    });
  }
  steps.pop();
  getElement("saved").textContent = step.labels ? `Removed: ${formatLabels(step.labels)}.` : "Back to the skipped stretch.";
  const { audio, image, error, hasConflict, ...previousSegment } = step.segment;
  queue.prependSegments([previousSegment]);
  await Promise.all([showNextSegment(), refreshStatus()]);
});

const queueSimilar = runExclusively(async () => {
  if (segment) getElement("saved").textContent = `The next ${await queue.insertSimilar()} sound most like this one.`;
});

function chooseClass(name, isAdded) {
  if (name === NO_LABELS || !(isAdded || selection.size || getElement("several").checked)) return labelSegment([name]);
  if (!selection.delete(name)) selection.add(name);
  renderControls();
}

function renderControls() {
  const createButton = (name, key) =>
    createElement(
      "button",
      { ariaPressed: selection.has(name), onclick: (event) => chooseClass(name, event.shiftKey) },
      ...(key < 10 ? [createElement("kbd", {}, key), " "] : []),
      formatLabels([name]),
      ...(counts.get(name) ? [" ", createElement("small", {}, `(${counts.get(name)})`)] : []),
    );
  const buttons = listClasses().map((name, index) => createButton(name, index + 1));
  const hint = createElement("span", { className: "hint" }, "Type a name for this sound. It then gets a button and a key.");
  const children = buttons.length ? [...buttons, createButton(NO_LABELS, 0)] : [hint];
  const container = getElement("classes");
  if (!children.every((child, index) => child.isEqualNode(container.children[index] ?? null))) {
    const focusIndex = [...container.children].indexOf(document.activeElement);
    container.replaceChildren(...children);
    children[focusIndex]?.focus();
  }
  getElement("confirm").hidden = !selection.size;
  getElement("accept").hidden = !segment?.predicted_labels.length;
  getElement("accept-text").textContent = `Accept ${formatLabels(segment?.predicted_labels ?? [])}`;
  getElement("undo").disabled = !steps.length;
  getElement("similar").disabled = !segment;
}

function renderStatus() {
  const { analysis, training, head } = status;
  getElement("analysis").hidden = analysis.state !== "running";
  getElement("analysis-progress").value = analysis.fraction_done;
  getElement("workspace").hidden = analysis.state !== "done";
  if (analysis.state === "failed") showError(new Error(analysis.message));
  for (const name of counts.keys()) counts.set(name, 0);
  for (const [name, count] of status.classes) counts.set(name, count);
  const unreadableText = status.unreadable_count ? ` ${formatCount(status.unreadable_count, "file")} could not be read.` : "";
  getElement("counts").textContent =
    `${status.labeled_count} of ${formatCount(status.segment_count, "clip")} labelled, in ${status.labels_file}.${unreadableText}`;
  getElement("lost").hidden = !status.lost_count;
  getElement("lost-text").textContent = `An edit has removed ${formatCount(status.lost_count, "label")} from ${status.labels_file}.`;
  const isTraining = training.state === "running";
  getElement("retrain").disabled = isTraining || status.classes.length < 2;
  getElement("training-progress").hidden = !isTraining;
  getElement("training-progress").value = training.fraction_done;
  getElement("download-model").hidden = !head;
  getElement("training-text").textContent = {
    idle: status.classes.length < 2 ? "Label two kinds of sound, and then train a model of your own." : "",
    running: `${training.message}…`,
    failed: `Training failed: ${training.message}.`,
    done: head?.summary,
  }[training.state];
  const pairs = training.state === "done" ? head.confused_pairs : [];
  const formatPair = ({ labels, count }) => `${formatLabels(labels)} were confused in ${formatCount(count, "clip")}`;
  getElement("confusions").replaceChildren(...pairs.map((pair) => createElement("li", {}, formatPair(pair))));
  renderControls();
}

/** Read the status again, which also shows edits from other tabs, and schedule the next time. */
async function refreshStatus() {
  try {
    const newStatus = await requestJson("GET", "v1/labeling");
    const hasFinished = (task) => newStatus[task].state === "done" && status?.[task].state !== "done";
    const [isAnalysed, isRetrained] = [hasFinished("analysis"), status && hasFinished("training")];
    status = newStatus;
    if (pollError) showError((pollError = null));
    renderStatus();
    if (isAnalysed) runExclusively(showNextSegment)();
    else if (isRetrained) {
      if (segment) segment.predicted_labels = []; // They are an older model's.
      renderControls();
      await queue.replaceUpcoming();
    }
  } catch (error) {
    if (error.status === 404) return false;
    showError((pollError = error));
  }
  const isRunning = [status?.analysis.state, status?.training.state].includes("running");
  clearTimeout(pollTimer);
  pollTimer = setTimeout(refreshStatus, isRunning ? BUSY_POLL_MILLISECONDS : IDLE_POLL_MILLISECONDS);
  return true;
}

function handleKey(event) {
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (isTyping && event.key === "Escape") event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat || !getElement("workspace").checkVisibility()) return;
  const audio = getElement("segment-audio");
  const digit = event.code.match(/^(?:Digit|Numpad)(\d)$/)?.[1]; // Shift changes `key`.
  const className = digit && listClasses().length && [NO_LABELS, ...listClasses()][digit];
  // A control that was reached by keyboard keeps its own use of Space and Enter.
  const isOnControl = event.target.matches("button, a, input, audio");
  const clickButton = (id) => () => getElement(id).checkVisibility() && getElement(id).click();
  const action = className
    ? () => chooseClass(className, event.shiftKey)
    : {
        a: clickButton("accept"),
        s: clickButton("skip"),
        u: clickButton("undo"),
        m: clickButton("similar"),
        r: clickButton("retrain"),
        n: () => getElement("new-class").focus(),
        enter: !isOnControl && clickButton("confirm"),
        " ": !isOnControl && (() => (audio.paused ? startPlayback(audio) : audio.pause())),
      }[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
}

/** Return whether the server has recordings to label. */
export async function startLabelView(card) {
  const audio = getElement("segment-audio");
  getElement("model-classes").append(...card.classes.map((value) => createElement("option", { value })));
  getElement("class-form").onsubmit = (event) => {
    event.preventDefault();
    const input = getElement("new-class");
    const typedName = input.value.trim();
    if (!typedName || isBusy) return;
    const name = listClasses().find((other) => other.toLowerCase() === typedName.toLowerCase()) ?? typedName;
    if (selection.size || getElement("several").checked) counts.set(name, counts.get(name) ?? 0);
    input.value = "";
    input.blur();
    chooseClass(name, false);
  };
  getElement("confirm").onclick = () => labelSegment([...selection]);
  getElement("accept").onclick = () => labelSegment(segment?.predicted_labels ?? []);
  getElement("skip").onclick = skipSegment;
  getElement("undo").onclick = undoStep;
  getElement("similar").onclick = queueSimilar;
  getElement("restore").onclick = reportErrors(() => requestBlob("POST", "v1/labeling/restoration").then(refreshStatus));
  getElement("retrain").onclick = reportErrors(async () => {
    status.training = await requestJson("POST", "v1/labeling/training");
    await refreshStatus();
  });
  getElement("download-model").onclick = reportErrors(async () => saveFile(await requestBlob("GET", "v1/labeling/model"), "model.hear"));
  getElement("segment-figure").onclick = (event) => {
    audio.currentTime = getClickFraction(event) * (audio.duration || 0);
    startPlayback(audio);
  };
  // After a click with a pointer, Space plays instead of pressing that button again.
  getElement("workspace").addEventListener("click", (event) => event.detail && event.target.closest("button, [type=checkbox]")?.blur());
  followPlayback(audio, getElement("segment-cursor"), (time) => time / audio.duration);
  document.addEventListener("keydown", handleKey);
  return (getElement("no-directory").hidden = await refreshStatus());
}
