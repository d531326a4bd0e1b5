// Try it: predict a dropped or recorded file, and show its timeline over its spectrogram.

import { requestBlob, requestJson } from "./api.js";
import {
  createElement, followPlayback, formatTime, getClickFraction, getElement, reportErrors, saveFile, setSource, startPlayback,
} from "./dom.js";

const MAX_PLAYED_SECONDS = 60;
const STATUS_NAMES = { silence: "(silence)", no_signal: "(no signal)" };

let card, result, recorder, playbackStart;
let upload = new AbortController();
let playback = new AbortController();

const getLabels = (segment) => (segment.labels.length ? segment.labels : [segment.label ?? STATUS_NAMES[segment.status]]);

async function predictFile(file) {
  upload.abort();
  playback.abort();
  const { signal } = (upload = new AbortController());
  const showProgress = (fraction) => {
    getElement("upload-text").textContent = `${fraction < 1 ? "Sending" : "Listening to"} ${file.name}…`;
    if (fraction < 1) getElement("upload-progress").value = fraction;
    else getElement("upload-progress").removeAttribute("value");
  };
  showProgress(0);
  getElement("result-audio").pause();
  getElement("result").hidden = getElement("result-audio").hidden = true;
  getElement("upload").hidden = false;
  try {
    const query = new URLSearchParams({ name: file.name });
    const [{ segments }, image] = await Promise.all([
      requestJson("POST", `v1/predict?timeline=true&${query}`, { body: file, signal, onUploadProgress: showProgress }),
      requestBlob("POST", `v1/spectrogram?${query}`, { body: file, signal }),
    ]);
    result = { file, segments, seconds: segments.at(-1).end };
    setSource(getElement("result-image"), image);
    renderResult();
  } finally {
    if (signal === upload.signal) getElement("upload").hidden = true;
  }
}

/** Return each label's runs of consecutive segments. */
function findRuns(segments) {
  const runsByLabel = new Map();
  for (const segment of segments) {
    for (const label of getLabels(segment)) {
      const runs = runsByLabel.get(label) ?? runsByLabel.set(label, []).get(label);
      if (runs.at(-1)?.end === segment.start) runs.at(-1).end = segment.end;
      else runs.push({ start: segment.start, end: segment.end });
    }
  }
  return runsByLabel;
}

function createRunButton(label, { start, end }) {
  const title = `${label}, ${formatTime(start)} to ${formatTime(end)}`;
  const button = createElement("button", { title, ariaLabel: title, onclick: reportErrors(() => playRange(start, end)) }, label);
  const index = card.classes.indexOf(label);
  button.classList.toggle("unclassified", index < 0);
  button.style.setProperty("--hue", 240 + 137.5 * index);
  Object.assign(button.style, { left: `${(100 * start) / result.seconds}%`, width: `${(100 * (end - start)) / result.seconds}%` });
  return button;
}

function renderResult() {
  const sumSeconds = (runs) => runs.reduce((sum, { start, end }) => sum + end - start, 0);
  const entries = [...findRuns(result.segments)].sort((first, second) => sumSeconds(second[1]) - sumSeconds(first[1]));
  const buttons = entries.map(([label, runs]) => runs.map((run) => createRunButton(label, run)));
  const lanes = card.head.problem === "multi_label" ? buttons : [buttons.flat()];
  getElement("lanes").replaceChildren(...lanes.map((children) => createElement("div", { className: "lane" }, ...children)));
  const shares = entries.map(([label, runs]) => `${label} ${Math.round((100 * sumSeconds(runs)) / result.seconds)}%`);
  const isClipped = result.segments.some((segment) => segment.quality_flags.includes("clipped"));
  getElement("result-summary").textContent = `Share of the time: ${shares.join(", ")}.${isClipped ? " The recording is clipped." : ""}`;
  getElement("result-title").textContent = result.file.name;
  getElement("result-end").textContent = formatTime(result.seconds);
  getElement("result").hidden = false;
}

/** The server converts the range, since browsers cannot play every format. */
async function playRange(start, end) {
  playback.abort();
  const { signal } = (playback = new AbortController());
  const query = new URLSearchParams({ start, seconds: Math.min(end - start, MAX_PLAYED_SECONDS), name: result.file.name });
  const audio = getElement("result-audio");
  setSource(audio, await requestBlob("POST", `v1/excerpt?${query}`, { body: result.file, signal }));
  playbackStart = start;
  audio.hidden = false;
  startPlayback(audio);
}

async function toggleRecording() {
  if (recorder?.state === "recording") return recorder.stop();
  if (!navigator.mediaDevices) throw new Error("the browser allows the microphone only on localhost or over HTTPS");
  // A browser's speech processing would remove the very background that tells the scene.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(`the microphone cannot be used (${error.message}); check the browser's permission`);
  });
  const button = getElement("record");
  const [idleText, startTime] = [button.textContent, Date.now()];
  const showTime = () => (button.textContent = `Stop recording (${formatTime((Date.now() - startTime) / 1000)})`);
  const timer = setInterval(showTime, 250);
  recorder = new MediaRecorder(stream, { audioBitsPerSecond: 192_000 });
  recorder.ondataavailable = reportErrors(({ data }) => {
    clearInterval(timer);
    stream.getTracks().forEach((track) => track.stop());
    Object.assign(button, { textContent: idleText, ariaPressed: null });
    return predictFile(new File([data], "microphone"));
  });
  recorder.start();
  button.ariaPressed = "true";
  showTime();
}

function formatCsv() {
  const formatText = (text) => `"${text.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`; // A spreadsheet would run a formula.
  const rows = result.segments.map((segment) => [
    formatText(result.file.name), segment.start, segment.end, formatText(getLabels(segment).join(";")), segment.confidence ?? "",
  ]);
  return `\ufefffile,start,end,label,confidence\n${rows.join("\n")}\n`;
}

export function startTryView(modelCard) {
  card = modelCard;
  const saveResult = (text, suffix) => saveFile(new Blob([text]), `${result.file.name.replace(/\.\w+$/, "")}.${suffix}`);
  const predictFirstFile = reportErrors((files) => files[0] && predictFile(files[0]));
  getElement("choose").onclick = () => getElement("file").click();
  getElement("file").onchange = ({ target }) => {
    predictFirstFile(target.files);
    target.value = "";
  };
  const dropZone = getElement("drop-zone");
  document.ondragover = (event) => {
    event.preventDefault();
    dropZone.classList.add("dragging");
  };
  document.ondragleave = () => dropZone.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    dropZone.classList.remove("dragging");
    if (event.dataTransfer.files.length) location.hash = "#try";
    predictFirstFile(event.dataTransfer.files);
  };
  getElement("record").onclick = reportErrors(toggleRecording);
  getElement("cancel").onclick = () => upload.abort();
  getElement("download-csv").onclick = () => saveResult(formatCsv(), "csv");
  getElement("download-json").onclick = () => saveResult(JSON.stringify({ segments: result.segments }, null, 2), "json");
  getElement("result-figure").onclick = reportErrors((event) => {
    const time = Math.min(getClickFraction(event), 0.999) * result.seconds;
    return playRange(time, result.segments.find((segment) => segment.end > time).end);
  });
  followPlayback(getElement("result-audio"), getElement("result-cursor"), (time) => (playbackStart + time) / result.seconds);
}
