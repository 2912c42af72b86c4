// What the mailboxes and the tree both say of an actor.
import { post } from "./api.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { badge, button } from "./parts.js";
import { route } from "./route.js";

// Each wait has a label, a tone, and a sentence that explains it.
const waits = new Map(Object.entries({
  "pause": ["Paused", "warn", "It is paused, and starts nothing until it is resumed."],
  "health check": ["Health check", "bad", "A failing health check or an open breaker has paused it."],
  "restart": ["Restart", "bad", "It is waiting to restart."],
  "parked key": ["Parked key", "bad", "A dead letter holds up the messages behind it, until it is replayed or discarded."],
  "retry": ["Retry", "warn", "A failed message is waiting for its next attempt."],
  "rate limit": ["Rate limit", "warn", "It is held back by its rate limit."],
  "concurrency limit": ["Concurrency limit", "warn", "As many messages are running as a limit allows, for their key or on all nodes."],
  "debounce": ["Debounce", "", "Its messages are held until their keys are quiet."],
  "stash": ["Stash", "warn", "The actor has stashed its messages, and has yet to take them back."],
  "deferred reply": ["Deferred reply", "warn", "The actor has deferred its replies, and has yet to give them."],
  "busy workers": ["Busy workers", "warn", "All its workers are busy."],
  "batch": ["Batch", "", "It is waiting for a batch to fill."],
  "delay": ["Delay", "", "Its messages are held for their delay."],
  "running key": ["Running key", "warn", "Its messages wait for a running one with the same key."],
}));

export const due = (a) => a.ledger.pending - a.later;

export const reason = (a) => waits.get(a.waiting)?.[2] ?? (a.running > 0 ? "Its handlers are still running." : "It is about to start the next.");

// isBehind leaves out the waits that a mailbox has by design, and those that are over in a moment.
export const isBehind = (a) => a.senders > 0 || (due(a) > 0 && a.oldestSeconds >= 2 && !["batch", "delay", "debounce"].includes(a.waiting));

export function state(a) {
  const wait = a.paused && !a.waiting ? ["Paused", "warn"] : waits.get(a.waiting) ?? (a.waiting && [a.waiting, ""]);
  const notes = [
    a.waitingLimit,
    a.waitingKey && `key ${a.waitingKey}`,
    a.waitingSeconds >= 1 && `${duration(a.waitingSeconds)} left`,
    a.waiting === "busy workers" && `${a.running} running`,
    a.senders > 0 && `${count(a.senders, "sender")} blocked`,
    a.parked > 0 && a.waiting !== "parked key" && count(a.parked, "parked key"),
    a.later > 0 && `${count(a.later, "message")} for later`,
    a.draining && "draining",
  ].filter(Boolean).join(" · ");
  return [wait ? badge(wait[1] === "warn" && !a.paused && !isBehind(a) ? "" : wait[1], wait[0]) : h("span.muted", "–"), notes && h("div.sub.clip", { title: notes }, notes)];
}

export function pauseButton(a, app) {
  if (app.readOnly || a.kind === "listeners" || a.waiting === "health check") return null; // Resume does not lift the last
  const [text, path, done] = a.paused ? ["Resume", "resume", "Resumed"] : ["Pause", "pause", "Paused"];
  return button(text, () => app.act(async () => {
    const now = await post(path, route().node, { name: a.name });
    return a.paused && now.paused ? `${a.name} is still paused, by a health check or a breaker.` : `${done} ${a.name}.`;
  }), { "aria-label": `${text} ${a.name}`, class: a.paused && "primary" });
}
