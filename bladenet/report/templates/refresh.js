// Swaps in the newest page, and keeps open what the reader has opened.
const PAUSE_MS = 2000;
let shown = null;
async function refresh() {
  if (!document.hidden) {
    const text = await fetch(location.href, { cache: "no-store" })
      .then((reply) => (reply.ok ? reply.text() : null))
      .catch(() => null);
    document.getElementById("stopped").hidden = text !== null;
    if (text !== null && text !== shown) {
      const page = new DOMParser().parseFromString((shown = text), "text/html");
      for (const { id, open } of document.querySelectorAll("details[id]")) {
        page.getElementById(id)?.toggleAttribute("open", open);
      }
      document.title = page.title;
      document.querySelector("main").replaceWith(page.querySelector("main"));
    }
  }
  setTimeout(refresh, PAUSE_MS);
}
setTimeout(refresh, PAUSE_MS);
