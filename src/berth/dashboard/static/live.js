// Fetches the page with the token, and keeps it current. The server makes every page whole.

import { authorization, takeToken } from "./token.js";

const PATIENCE_MS = 20_000;
const PING_MS = 3000;
const NO_TOKEN = "Open the address that berth dashboard printed. Its token is new at each start.";
const NO_ANSWER = "The dashboard does not answer. If it has stopped, run berth dashboard again.";

let lastAnswer = Date.now();

// Changes only what differs, so that focus, scrolling, a selection and half-typed text all survive.
function patch(old, next) {
  if (old.nodeName !== next.nodeName) return old.replaceWith(next);
  if (old.isEqualNode(next)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = next.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const before = [...old.childNodes];
  const after = [...next.childNodes];
  after.forEach((child, index) => (index < before.length ? patch(before[index], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

function showNotice(text) {
  const notice = document.getElementById("offline");
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = false;
}

function showOffline(advice) {
  showNotice(advice);
  document.getElementById("age")?.classList.add("stale");
  document.getElementById("freshness")?.replaceChildren("Out of date");
}

function showAge() {
  const age = document.querySelector("[data-age]");
  if (!age) return;
  const seconds = Number(age.dataset.age) + Math.floor((Date.now() - lastAnswer) / 1000);
  age.textContent = seconds < 120 ? `${seconds}s` : `${Math.floor(seconds / 60)}m`;
}

function show(status, html) {
  if (status === 403) return showOffline(NO_TOKEN);
  const page = new DOMParser().parseFromString(html, "text/html");
  if (!page.getElementById("main")) return showOffline("The dashboard failed to make this page. Its terminal says why.");
  document.title = page.title;
  patch(document.body, page.body);
  lastAnswer = Date.now();
}

// It blocks, since a browser goes to a fragment, or back to where it had scrolled, only while a page is loading.
function enter() {
  const request = new XMLHttpRequest();
  request.open("GET", location.href, false);
  request.setRequestHeader("Authorization", authorization());
  try {
    request.send();
    show(request.status, request.responseText);
  } catch {
    showOffline(NO_ANSWER);
  }
}

function get(url, signal) {
  return fetch(url, { headers: { Authorization: authorization() }, signal });
}

async function refresh() {
  try {
    const response = await get(location.href, AbortSignal.timeout(PATIENCE_MS));
    show(response.status, await response.text());
  } catch {
    showOffline(NO_ANSWER);
  }
}

// A link cannot send a header, so the file is fetched first and then saved.
async function download(url) {
  try {
    const response = await get(url);
    if (!response.ok) return showNotice(response.status === 403 ? NO_TOKEN : await response.text());
    const link = document.createElement("a");
    link.download = response.headers.get("Content-Disposition").match(/filename="(.*)"/)[1];
    link.href = URL.createObjectURL(await response.blob());
    link.click();
    URL.revokeObjectURL(link.href);
  } catch {
    showOffline(NO_ANSWER);
  }
}

// False if it was cut short, by the tab being shown or hidden.
function pause(ms) {
  return new Promise((resolve) => {
    setTimeout(resolve, ms, true);
    document.onvisibilitychange = () => resolve(false);
  });
}

async function isStillLive() {
  if (document.hidden || document.querySelector("#age.stale")) return false;
  return get("/ping", AbortSignal.timeout(PATIENCE_MS)).then(({ ok }) => ok, () => false);
}

// A page that is costly to make is fetched seldom, but must stop saying "Live" as soon as any other.
async function untilDue() {
  let left = 1000 * document.body.dataset.refresh;
  for (; left > PING_MS; left -= PING_MS) if (!(await pause(PING_MS)) || !(await isStillLive())) return;
  await pause(left);
}

async function keepCurrent() {
  for (;;) {
    await untilDue();
    if (!document.hidden) await refresh();
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
});

document.addEventListener("click", (event) => {
  if (!event.target.matches("a[download]")) return;
  event.preventDefault();
  download(event.target.href);
});

// Once a form has been edited, the answer below it is to another question.
document.addEventListener("input", ({ target }) => {
  if (target.matches(".ask *")) document.documentElement.classList.add("edited");
});

// After Back, a form must show what the URL asks, and not what was typed on leaving. This is for a page that the
// browser kept whole. For one that it loads again, each form has autocomplete="off".
window.addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.forms) form.reset();
  document.documentElement.classList.remove("edited");
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

const isEntry = "entry" in document.body.dataset;
takeToken(!isEntry);
if (location.pathname.endsWith(".csv")) {
  showNotice("Your browser is saving the file.");
  download(location.href);
} else {
  if (isEntry) enter();
  setInterval(showAge, 1000);
  keepCurrent();
}
