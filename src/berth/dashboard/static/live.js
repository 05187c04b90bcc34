// Keeps the page current. The server makes every page whole, so each view also works without this script.

const PATIENCE_MS = 20_000;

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

function showOffline(advice) {
  const notice = document.getElementById("offline");
  if (notice.textContent !== advice) notice.textContent = advice;
  notice.hidden = false;
  document.getElementById("age").classList.add("stale");
  document.getElementById("freshness")?.replaceChildren("Out of date");
}

function showAge() {
  const age = document.querySelector("[data-age]");
  if (!age) return;
  const seconds = Number(age.dataset.age) + Math.floor((Date.now() - lastAnswer) / 1000);
  age.textContent = seconds < 120 ? `${seconds}s` : `${Math.floor(seconds / 60)}m`;
}

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 403) return showOffline("The dashboard has been restarted. Open the address that it printed.");
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.getElementById("main")) return showOffline("The dashboard failed to make this page. Its terminal says why.");
    patch(document.body, page.body);
    lastAnswer = Date.now();
  } catch {
    showOffline("The dashboard does not answer. If it has stopped, run berth dashboard again.");
  }
}

async function keepCurrent() {
  for (;;) {
    await new Promise((resolve) => {
      setTimeout(resolve, 1000 * document.body.dataset.refresh);
      document.onvisibilitychange = resolve;
    });
    if (!document.hidden) await refresh();
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
});

// Once a form has been edited, the answer below it is to another question.
document.addEventListener("input", ({ target }) => {
  if (target.matches(".ask *")) document.documentElement.classList.add("edited");
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

// The token is now in a cookie. Without it, the address is safe to paste anywhere.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

setInterval(showAge, 1000);
keepCurrent();
