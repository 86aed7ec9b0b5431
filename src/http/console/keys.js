// Listing, making and revoking keys.

import { call } from "./api.js";
import { copyable, element, failure, field, form, note, section, table } from "./dom.js";

/** @type {(grant: { role: string, namespace: string[], selector?: object }) => string} */
function describe({ role, namespace, selector }) {
  const pairs = Object.entries(selector ?? {}).map(([key, value]) => `${key}=${value}`);
  return [role, namespace.join("$") || "$", ...pairs].join(" ");
}

/** @type {(values: Record<string, string>) => object} */
function request({ name, namespace, selector, role, days }) {
  const pairs = (selector ? selector.split("$") : []).map((pair) => pair.match(/^(.+?)=(.*)$/)?.slice(1));
  if (pairs.includes(undefined) || new Set(pairs.map(([key]) => key)).size < pairs.length) {
    throw new Error("Write the selector as key=value, each key once, with $ between pairs.");
  }
  const path = namespace === "$" ? [] : namespace.split("$");
  const grants = [{ namespace: path, selector: Object.fromEntries(pairs), role }];
  return { name, grants, ...(days && { ttl_seconds: days * 86400 }) };
}

/** @type {() => Promise<HTMLElement[]>} */
export async function keysView() {
  const list = element("div");
  const refresh = async () => list.replaceChildren(await keyTable().catch(failure));
  const row = (key) => {
    const onclick = () =>
      confirm(`Revoke the key "${key.name}"? Its tokens end with it.`) &&
      call("DELETE", `auth/keys/${key.id}`).then(refresh, (error) => list.prepend(failure(error)));
    const expires = key.expires_at ? new Date(key.expires_at).toLocaleString() : "never";
    return [key.name, key.grants.map(describe).join("; "), expires, key.id, element("button", { onclick }, "Revoke")];
  };
  const keyTable = async () =>
    table(["Name", "Grants", "Expires", "Id", ""], (await call("GET", "auth/keys")).keys.map(row));

  const roles = ["reader", "writer", "admin"].map((role) => element("option", {}, role));
  const fields = [
    field("Name", "name", { required: true }),
    field("Namespace", "namespace", { required: true, placeholder: "$ is the root" }),
    field("Selector", "selector", { placeholder: "tenant=acme" }),
    element("label", {}, "Role", element("select", { name: "role" }, ...roles)),
    field("Days until it expires", "days", { type: "number", min: 1 }),
  ];
  const create = form("Make key", fields, async (values) => {
    const { key } = await call("POST", "auth/keys", request(values));
    await refresh();
    return element("div", {}, note("Keep this key now. It is not shown again."), copyable(key));
  });
  await refresh();
  return [element("h1", {}, "Keys"), section("New key", create), section("", list)];
}
