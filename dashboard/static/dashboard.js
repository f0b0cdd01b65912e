// The theme, the keys and the live list. Every page works without it.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
const one = (selector) => document.querySelector(selector);

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  root.dataset.theme = theme;
  if (theme === system) localStorage.removeItem("theme");
  else localStorage.theme = theme;
}

function move(step) {
  const stops = [...document.querySelectorAll("[data-stop]")];
  const from = stops.indexOf(document.activeElement.closest("[data-stop]"));
  const stop = stops[from < 0 ? 0 : from + step];
  if (!stop) return;
  const target = stop.querySelector("summary, a[href]") ?? Object.assign(stop, { tabIndex: -1 });
  target.focus();
}

let afterG = false;
addEventListener("keydown", (event) => {
  const filters = one(".filters[open]");
  if (event.key === "Escape" && filters) {
    filters.open = false;
    filters.querySelector("summary").focus();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=radio])")) return;
  const places = [...document.querySelectorAll("[data-key]")];
  const place = afterG && places.find((link) => link.dataset.key === event.key);
  afterG = event.key === "g";
  if (place) place.click();
  else if (event.key === "/" && one("#q")) one("#q").select();
  else if (event.key === "/") one("[data-key=q]")?.click();
  else if (event.key === "j" || event.key === "k") move(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

// The server's own page is parsed as a document, so no string ever becomes markup here.
function refresh() {
  if (document.hidden || !getSelection().isCollapsed) return setTimeout(refresh, REFRESH_MS);
  const request = new XMLHttpRequest();
  request.open("GET", location.href);
  request.responseType = "document";
  request.onloadend = () => {
    const fresh = request.status === 200 && request.response?.querySelector("[data-live]");
    one("#stale").hidden = Boolean(fresh);
    if (fresh && !fresh.isEqualNode(one("[data-live]"))) replace(one("[data-live]"), fresh);
    setTimeout(refresh, REFRESH_MS);
  };
  request.send();
}

function replace(old, fresh) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  old.replaceWith(fresh);
  const same = focused && document.getElementById(focused.id);
  if (same) Object.assign(same, { tabIndex: focused.tabIndex }).focus({ preventScroll: true });
}

// Locally the cookie is for a path that is new at each start. Storage, unlike cookies, is for one port,
// so it can lead a bookmark or a typed address there.
function findBase() {
  const base = location.pathname.match(/^\/~[^/]*/)?.[0] ?? "";
  const known = localStorage.base;
  if (base && one("#main")) localStorage.base = base;
  else if (known && known !== base && one("[data-status='401']")) {
    location.replace(known + location.href.slice(location.origin.length + base.length));
  }
}

addEventListener("DOMContentLoaded", () => {
  findBase();
  one("#theme")?.addEventListener("click", switchTheme);
  if (one("[data-live]")) setTimeout(refresh, REFRESH_MS);
  const wanted = location.hash && document.getElementById(location.hash.slice(1))?.closest("details.did");
  if (wanted) wanted.open = true;
  for (const form of document.querySelectorAll("form:not([method])")) {
    form.addEventListener("formdata", ({ formData }) => {
      for (const [name, value] of [...formData]) if (!value) formData.delete(name);
    });
  }
});
