// Fetches the page again and changes only what differs, so that a selection, the focus, ticks and
// open lists stay as they are.
const PAUSE_MS = 2000;
const PATIENCE_MS = 10000;

const live = document.getElementById("live");
const stale = document.getElementById("stale");
let answeredAt = new Date();
let lastAsked = 0;
let lastShown = 0;
let endNotice = null;

function updateText(node, text) {
  let start = 0;
  while (start < text.length && node.data[start] === text[start]) start++;
  if (node.data !== text) node.replaceData(start, node.length - start, text.slice(start));
}

function update(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) return updateText(node, fresh.data);
  for (const { name } of [...node.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, fresh);
}

// Each fresh child takes over the first old one of its kind, or of its id if it has one.
function updateChildren(parent, fresh) {
  const kindOf = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unused = new Map([...parent.childNodes].map((node) => [kindOf(node), []]));
  for (const node of parent.childNodes) unused.get(kindOf(node)).push(node);
  const wanted = [...fresh.childNodes].map((child) => {
    const old = unused.get(kindOf(child))?.shift();
    if (old) update(old, child);
    return old ?? child;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // Moving an element would cost it its selection, so it is the text between them that moves.
  let next = parent.firstChild;
  for (const node of wanted) {
    while (next && next !== node && next.nodeType === Node.TEXT_NODE) {
      next = next.nextSibling;
      (next?.previousSibling ?? parent.lastChild).remove();
    }
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function show(page) {
  const focused = document.activeElement;
  update(live, page.getElementById("live"));
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  document.title = page.title;
  stale.hidden = true;
  answeredAt = new Date();
  listenForTheEnd();
}

function showSilence() {
  if (live.hasAttribute("data-ended")) return;
  const at = answeredAt.toLocaleString();
  stale.textContent = `The coordinator does not answer. This is what it said at ${at}.`;
  stale.hidden = false;
  Object.assign(document.getElementById("state"), { className: "badge", textContent: "no answer" });
}

async function refresh() {
  const number = ++lastAsked;
  let page = null;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    // That is silence too.
  }
  if (number < lastShown) return;
  lastShown = number;
  if (page?.getElementById("live")) show(page);
  else showSilence();
}

// `fedq run` waits for this page as it ends. Unlike a timer, a socket also wakes a hidden tab.
function listenForTheEnd() {
  if (endNotice || !live.dataset.notice) return;
  const address = new URL(live.dataset.notice, location.href);
  const socket = (endNotice = new WebSocket(address.href.replace(/^http/, "ws")));
  socket.onmessage = () => refresh().finally(() => socket.close());
  socket.onclose = () => (endNotice = null);
}

async function keepRefreshing() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(keepRefreshing, PAUSE_MS);
  }
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
setTimeout(keepRefreshing, PAUSE_MS);
listenForTheEnd();
