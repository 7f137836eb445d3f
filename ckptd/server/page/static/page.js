// Keeps the view up to date, and says when it cannot. Without this, the page is whole but still.
//
// It polls: a browser allows six connections to a host, so a stream for each tab would stall the
// seventh tab.
"use strict";

const POLL_MS = 700;
const PATIENCE_MS = 5000;
const TYPING_MS = 150;
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]; // as in words.py

const view = document.getElementById("view");
const offline = document.getElementById("offline");
const pulse = document.getElementById("pulse");
let title = document.title;
let heardAt = new Date();
let shownQuery = location.search;
let latestRequest = 0;
let timer;

function spellTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const moment = new Date(element.dateTime);
    if (isNaN(moment)) continue;
    const seconds = Math.max(0, (Date.now() - moment) / 1000);
    const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? UNITS.at(-1);
    const isAge = element.classList.contains("age");
    element.title ||= moment.toLocaleString([], { timeZoneName: "short" });
    const text = isAge ? `${Math.floor(seconds / size)} ${unit} ago` : element.title;
    if (element.textContent !== text) element.textContent = text;
  }
}

// What tells a node from its siblings, so that it stays the same run or save when they move.
function keyOf(node) {
  return `${node.nodeName} ${node.id || node.dataset?.key || node.classList?.[0]}`;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Changes only what differs, so that focus, selection, scrolling and open details stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  if (old.matches(".offer") && isSelected(old)) {
    const [now, next] = [old, fresh].map((each) => each.querySelector("code")?.textContent);
    old.classList.toggle("held", now !== next); // someone is about to copy it
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.get(keyOf(node))?.push(node)) spare.set(keyOf(node), [node]);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) {
    // A save's key changes with its verdict, and both rows may have shown for a moment.
    const key = node.dataset?.key;
    const isInUse = key && (node.contains(document.activeElement) || isSelected(node));
    const heir = isInUse && pairs.find(([, each]) => each.dataset?.was === key);
    (heir ? heir[0] : node)?.remove();
    if (heir) heir[0] = node;
  }
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (kept) patch(kept, node);
  }
}

// A node that is moved loses the focus and the selection, so they are put back.
function keepingPlace(change) {
  const focused = document.activeElement;
  const selection = getSelection();
  const ends = () => ["anchorNode", "anchorOffset", "focusNode", "focusOffset"].map((key) => selection[key]);
  const before = selection.isCollapsed ? [] : ends();
  change();
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  const [anchor, start, focus, end] = before;
  const holds = (node, offset) => node?.isConnected && offset <= (node.length ?? node.childNodes.length);
  if (holds(anchor, start) && holds(focus, end) && ends().some((each, at) => each !== before[at])) {
    selection.setBaseAndExtent(...before);
  }
}

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  if (!fresh.getElementById("view")) throw new Error("Something else answers at this address.");
  if (fresh.documentElement.dataset.files !== document.documentElement.dataset.files) {
    location.reload(); // the daemon has been upgraded
  }
  spellTimes(fresh);
  keepingPlace(() => patch(view, fresh.getElementById("view")));
  title = fresh.title;
}

function sayHowItIs(problem) {
  if (!problem) heardAt = new Date();
  const text = `${problem} What is below is from ${heardAt.toLocaleString()}. Trying again.`;
  if (problem && offline.textContent !== text) offline.textContent = text;
  offline.hidden = !problem;
  pulse.hidden = false;
  pulse.textContent = problem ? "offline" : "live";
  document.body.classList.toggle("stale", Boolean(problem));
  document.title = problem ? `(offline) ${title}` : title;
}

async function ask(query) {
  const headers = query === shownQuery ? { "If-None-Match": view.dataset.etag } : {};
  const options = { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(location.origin + location.pathname + query, options);
  return { status: response.status, html: await response.text() };
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const query = location.search;
  const answer = await ask(query).catch(() => null);
  if (request !== latestRequest) return;
  try {
    if (!answer) throw new Error("The daemon does not answer.");
    if (answer.status === 401) throw new Error("The daemon no longer takes this token: reload.");
    if (answer.status >= 500) throw new Error(`The daemon does not answer (${answer.status}).`);
    if (answer.status !== 304) show(answer.html);
    shownQuery = query;
    sayHowItIs("");
  } catch (error) {
    sayHowItIs(error.message);
  }
  spellTimes(view);
  timer = setTimeout(refresh, POLL_MS);
}

function search(form) {
  const url = new URL(form.action);
  const words = form.elements.q.value;
  if (words) url.search += `${url.search ? "&" : ""}q=${encodeURIComponent(words)}`;
  history.replaceState(null, "", url.pathname + url.search + url.hash);
  clearTimeout(timer);
  latestRequest++;
  timer = setTimeout(refresh, TYPING_MS);
}

// A page that is served without TLS from another host has no navigator.clipboard.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  const isCopied = document.execCommand("copy");
  if (isCopied) getSelection().removeAllRanges();
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("input", ({ target }) => target.form && search(target.form));
document.addEventListener("submit", (event) => {
  event.preventDefault();
  search(event.target);
});
document.addEventListener("click", ({ target }) => target.matches(".copy") && copy(target));
document.addEventListener("pointerover", ({ target }) => {
  const hovered = target.closest(".plot a");
  const index = hovered ? [...hovered.parentNode.querySelectorAll("a")].indexOf(hovered) : -1;
  for (const plot of document.querySelectorAll(".plot")) {
    const link = plot.querySelectorAll("a")[index];
    const readout = plot.querySelector(".readout");
    plot.querySelector(".pointed")?.classList.remove("pointed");
    link?.classList.add("pointed");
    readout.textContent = link?.textContent ?? readout.dataset.latest;
  }
});
document.addEventListener("selectionchange", () => {
  if (![...view.querySelectorAll(".held")].every(isSelected)) view.dataset.etag = ""; // ask afresh
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());

document.body.classList.add("scripted");
spellTimes(view);
refresh();
