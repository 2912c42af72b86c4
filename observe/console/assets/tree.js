// The supervision tree. Only the branches that are open are loaded, a page of each.
import { pauseButton, state } from "./actor.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { badge, button, empty, heading, pager } from "./parts.js";

const size = 25;
const opened = new Map(); // node and parent, to the offset of its page
const keyOf = (r, parent) => JSON.stringify([r.node, parent]);

async function branch(r, parent, signal) {
  const offset = opened.get(keyOf(r, parent)) ?? 0;
  const page = await get("actors", { node: r.node, parent, sort: "name", offset, limit: size, history: false }, signal);
  await Promise.all(page.actors.filter((a) => opened.has(keyOf(r, a.name))).map(async (a) => { a.branch = await branch(r, a.name, signal); }));
  return { ...page, parent, offset };
}

function list(page, r, app) {
  return [
    h("ul", page.actors.map((a) => item(a, page.parent, r, app))),
    pager(page.offset, size, page.total, (offset) => { opened.set(keyOf(r, page.parent), offset); app.refresh(); }),
  ];
}

function item(a, parent, r, app) {
  const key = keyOf(r, a.name), open = Boolean(a.branch), entities = a.kind === "entities", listeners = a.kind === "listeners";
  const toggle = () => { if (open) opened.delete(key); else opened.set(key, 0); app.refresh(); };
  return h("li", { key: a.name },
    h("div.branch",
      a.children > 0 && !listeners || open ? button("›", toggle, { class: "toggle", "aria-expanded": String(open), "aria-label": `Children of ${a.name}` }) : h("span.toggle"),
      h("div.who", h("div", h("span.name", { title: a.name }, parent ? a.name.slice(parent.length + 1) : a.name),
        a.children > 0 && badge("", entities ? count(a.children, "entity", "entities") : listeners ? count(a.children, "listener") : count(a.children, "child", "children")),
        a.restarts > 0 && badge("bad", count(a.restarts, "restart"))), h("div.sub.clip", `${a.kind} · ${a.type}`)),
      h("div.state", (a.waiting || a.paused || a.draining) && state(a)),
      h("div.tally.muted", `${number(a.ledger.pending)} pending · ${number(a.ledger.handled)} handled`),
      h("div.actions", pauseButton(a, app))),
    open && h("div.children", a.branch.total > 0 ? list(a.branch, r, app)
      : h("p.muted", entities ? "Its entities share this mailbox, and none has children of its own." : "It has no children now.")));
}

export default {
  title: "Tree",
  every: () => 2,
  load: (r, signal) => branch(r, "", signal),
  head: () => heading("Supervision tree", "A parent supervises the actors under it, and they stop when it stops or restarts."),
  body: (page, r, app) => (page.total > 0 ? h("div.card.tree", list(page, r, app))
    : empty("No actors yet", `They appear here when ${page.node} starts them.`)),
};
