// What both views do to the page. Text is only ever set as text, never as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function showError(error) {
  if (error?.name === "AbortError") return;
  getElement("error").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
}

/** Return an event handler that clears the error message, runs `action`, and shows its error. */
export function reportErrors(action) {
  return async (...parameters) => {
    showError(null);
    try {
      await action(...parameters);
    } catch (error) {
      showError(error);
    }
  };
}

export function formatTime(seconds) {
  const [hours, minutes, rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const pad = (value) => String(value).padStart(2, "0");
  return hours ? `${hours}:${pad(minutes)}:${pad(rest)}` : `${minutes}:${pad(rest)}`;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Show `blob` in an image or an audio element, and release the one before it. */
export function setSource(element, blob) {
  URL.revokeObjectURL(element.src);
  element.src = URL.createObjectURL(blob);
}

export function saveFile(blob, name) {
  const link = createElement("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Move `cursor` while `audio` plays. `getFraction` maps the audio's time to the width of the spectrogram. */
export function followPlayback(audio, cursor, getFraction) {
  audio.addEventListener("play", function moveCursor() {
    cursor.hidden = audio.paused;
    cursor.style.left = `${100 * getFraction(audio.currentTime)}%`;
    if (!audio.paused) requestAnimationFrame(moveCursor);
  });
}

export function getClickFraction(event) {
  const { left, width } = event.currentTarget.getBoundingClientRect();
  return Math.min(Math.max((event.clientX - left) / width, 0), 1);
}

/** A browser refuses to play before the first key or click, and interrupts playing when the source changes. */
export const startPlayback = (audio) => audio.play().catch(() => {});
