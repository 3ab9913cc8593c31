// Keeps the chosen model, the drafts and the chats for as long as the tab is open.

const KEY = `tiffin-playground ${new URL(".", document.baseURI)}`; // Servers behind one proxy share an origin.

let written = sessionStorage.getItem(KEY);
const isStale = () => sessionStorage.getItem(KEY) !== written;

export const memory = JSON.parse(written) ?? { model: "", chatting: false, forms: {} };

// Stores the memory whenever the page is left or hidden, after `update` has brought it up to date.
export function keepOnLeaving(update) {
  const store = () => {
    if (isStale()) return;
    update();
    try {
      sessionStorage.setItem(KEY, JSON.stringify(memory));
    } catch {
      sessionStorage.removeItem(KEY); // It is over the browser's quota, and an older state would mislead.
    }
    written = sessionStorage.getItem(KEY);
  };
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store);
  // The Back button may bring back a frozen page, after a later one has gone on with the chat.
  addEventListener("pageshow", () => isStale() && location.reload());
}
