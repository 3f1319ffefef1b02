// Fetches the page again, and swaps the parts that have changed.
const PAUSE_MS = 2000;
const PATIENCE_MS = 20000;

function adopt(fresh) {
  for (const details of document.querySelectorAll("details[open]")) {
    fresh.getElementById(details.id)?.setAttribute("open", "");
  }
  const selection = getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const newer = fresh.getElementById(part.id);
    const isBeingCopied = !selection.isCollapsed && selection.containsNode(part, true);
    if (!isBeingCopied && !part.isEqualNode(newer)) part.replaceWith(newer);
  }
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    if (document.hidden) return;
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) adopt(new DOMParser().parseFromString(await response.text(), "text/html"));
    stale.hidden = response.ok;
  } catch {
    stale.hidden = false;
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

setTimeout(refresh, PAUSE_MS);
