// The console's entry point: signs the user in, and shows the view that the URL names.

import { call, post, route, setKey } from "./api.js";
import { element, failure, field, form, link, note, section, table } from "./dom.js";
import { keysView } from "./keys.js";
import { tableView } from "./tables.js";

const PAGE_SIZE = 200;
let latest = 0;

/** @type {(id: string[]) => HTMLElement} */
function heading(id) {
  const steps = id.flatMap((name, at) => [
    " / ",
    at === id.length - 1 ? name : link(name, "namespace", "", ...id.slice(0, at + 1)),
  ]);
  return element("h1", {}, link("Catalog"), ...steps);
}

/** @type {(id: string[], kind: "namespace" | "table", token?: string) => Promise<HTMLElement>} */
async function listing(id, kind, token) {
  const query = new URLSearchParams({ limit: PAGE_SIZE, ...(token && { page_token: token }) });
  const page = await call("GET", route("namespace", id, `${kind === "table" ? "table/" : ""}list?${query}`));
  const names = page[`${kind}s`].map((name) => [link(name, kind, "", ...id, name)]);
  const onclick = async (event) =>
    event.target.replaceWith(await listing(id, kind, page.page_token).catch(failure));
  const more = page.page_token && element("button", { onclick }, "More");
  return element("div", {}, table(["Name"], names), more);
}

/** @type {(id: string[], tab: string) => Promise<HTMLElement[]>} */
async function namespaceView(id, tab) {
  const isPartitioned = await post("partition", id, "list", { limit: 1 }).then(Boolean, () => false);
  if (isPartitioned) return tableView("namespace", id, tab);
  const [namespaces, tables] = await Promise.all([listing(id, "namespace"), listing(id, "table")]);
  return [section("Namespaces", namespaces), section("Tables", tables)];
}

function signInView() {
  const key = field("API key or token", "key", { type: "password", required: true });
  const signIn = form("Sign in", [key], async (values) => {
    setKey(values.key.trim());
    await call("GET", "auth/whoami");
    await show();
  });
  const card = section("Sign in", signIn, note("You see what your key's grants cover."));
  return Object.assign(card, { className: "narrow" });
}

/** @type {(caller: { name: string }) => HTMLElement[]} */
function menu(caller) {
  const onclick = () => {
    setKey(null);
    history.replaceState(null, "", "#/");
    show();
  };
  return [
    link("Catalog"),
    link("Keys", "keys"),
    element("a", { href: "../docs/" }, "API reference"),
    element("span", { className: "faint" }, caller.name),
    element("button", { onclick }, "Sign out"),
  ];
}

/** @type {() => Promise<HTMLElement[]>} */
async function view() {
  const [kind, tab, ...id] = location.hash.slice(2).split("/").map(decodeURIComponent);
  if (kind === "keys") return keysView();
  const content = kind === "table" ? tableView(kind, id, tab) : namespaceView(id, tab);
  return [heading(id), ...(await content.catch((error) => [failure(error)]))];
}

async function show() {
  const turn = ++latest;
  let [links, content] = [[], []];
  try {
    links = menu(await call("GET", "auth/whoami"));
    content = await view();
  } catch (error) {
    content = [error.status === 401 || !links.length ? signInView() : failure(error)];
  }
  if (turn !== latest) return;
  document.getElementById("menu").replaceChildren(...links);
  document.getElementById("view").replaceChildren(...content);
}

addEventListener("hashchange", show);
show();
