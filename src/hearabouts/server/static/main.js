// Start the page: the token, the model's card, and which view is shown.

import { requestJson } from "./api.js";
import { formatCount, getElement, reportErrors } from "./dom.js";
import { startLabelView } from "./label-view.js";
import { startTryView } from "./try-view.js";

function showView(defaultName) {
  const name = ["#try", "#label"].includes(location.hash) ? location.hash : defaultName;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === name ? "page" : null;
    getElement(`${link.hash.slice(1)}-view`).hidden = link.hash !== name;
  }
  document.querySelectorAll("audio").forEach((audio) => audio.pause());
}

const startPage = reportErrors(async () => {
  const card = await requestJson("GET", "v1/model").catch((error) => {
    if (error.status !== 401) throw error;
    getElement("token-form").hidden = false;
    if (sessionStorage.token) throw new Error("that token is not this server's; enter it again");
  });
  if (!card) return;
  getElement("token-form").hidden = true;
  getElement("model").textContent = `Model ${card.recipe}, with ${formatCount(card.classes.length, "label")}`;
  getElement("model").title = card.classes.join(", ");
  startTryView(card);
  const defaultName = (await startLabelView(card)) ? "#label" : "#try";
  addEventListener("hashchange", () => showView(defaultName));
  showView(defaultName);
});

if (location.hash.startsWith("#token=")) {
  sessionStorage.token = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
}
getElement("token-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = getElement("token").value.trim();
  startPage();
};
startPage();
