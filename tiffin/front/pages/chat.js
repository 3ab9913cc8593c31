// Holds a conversation, draws it, and turns it into OpenAI's messages.
// A turn is plain data, so that it can be stored: { said, choices, chosen }. A turn that follows tool results has no
// `said`. A choice is { content, reasoning, calls }, and a call is { id, name, arguments, result }.

import { make, Mistake } from "./dom.js";

export class Chat {
  node = make("div", { className: "chat" });
  #turns;
  #last; // This is the view of the last turn.
  #sendResults;

  constructor(turns, sendResults) {
    [this.#turns, this.#sendResults] = [turns, sendResults];
    for (const turn of turns) {
      this.#show(turn);
      this.end();
    }
  }

  messages() {
    return this.#turns.flatMap(({ said, choices, chosen }) => [
      ...(said ? [{ role: "user", content: said }] : []),
      ...messagesOf(choices[chosen]),
    ]);
  }

  awaitsResults() {
    return Boolean(this.#last?.resultBoxes().length);
  }

  requireResults() {
    const blank = this.#last.resultBoxes().find((box) => !box.value.trim());
    if (blank) throw new Mistake("Write the result of each call first.", blank);
  }

  begin(said) {
    this.#turns.push({ said, choices: [newChoice()], chosen: 0 });
    this.#show(this.#turns.at(-1));
  }

  add({ index, delta }) {
    this.#last.add(index, delta);
  }

  end() {
    this.#last.end();
  }

  clear() {
    this.#turns.length = 0;
    this.#last = undefined;
    this.node.replaceChildren();
  }

  #show(turn) {
    if (this.#last) this.#last.node.disabled = true; // The chat has gone on from its choice and its results.
    this.#last = turnView(turn, `turn-${this.#turns.indexOf(turn)}`, this.#sendResults);
    if (turn.said) this.node.append(make("p", { className: "turn user", dir: "auto" }, turn.said));
    this.node.append(this.#last.node);
  }
}

const newChoice = () => ({ content: "", reasoning: "", calls: [] });

// A call with no result is left out, because the protocol wants a result for each.
function messagesOf({ content, reasoning, calls }) {
  const answered = calls.filter((call) => call.result.trim());
  const written = answered.map((call) => ({
    id: call.id,
    type: "function",
    function: { name: call.name, arguments: call.arguments },
  }));
  return [
    { role: "assistant", content, reasoning_content: reasoning || undefined, tool_calls: written.length ? written : undefined },
    ...answered.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result })),
  ];
}

function turnView(turn, name, sendResults) {
  const goOn = make("button", { type: "button", className: "main results", hidden: true }, "Send the results");
  const node = make("fieldset", {}, goOn);
  const views = [];
  const resultBoxes = () => views[turn.chosen].resultBoxes();
  const offerResults = () => (goOn.hidden = !resultBoxes().length);
  goOn.onclick = sendResults;

  function show(choice, index) {
    const radio = make("input", { type: "radio", name, checked: index === turn.chosen });
    radio.onchange = () => {
      turn.chosen = index;
      offerResults();
    };
    views.push(choiceView(choice));
    const label = make("label", { className: "pick" }, radio, `Go on from answer ${index + 1}`);
    goOn.before(make("div", { className: "choice" }, label, views[index].node));
    node.classList.toggle("several", index > 0);
  }
  turn.choices.forEach(show);

  return {
    node,
    resultBoxes,
    add(index, delta) {
      while (turn.choices.length <= index) {
        turn.choices.push(newChoice());
        show(turn.choices.at(-1), turn.choices.length - 1);
      }
      views[index].add(delta);
    },
    end() {
      views.forEach((view) => view.end());
      offerResults();
    },
  };
}

function choiceView(choice) {
  const [summary, thought] = [make("summary"), make("p", { dir: "auto" }, choice.reasoning)];
  const fold = make("details", { className: "reasoning" }, summary, thought);
  const text = make("span", { className: "content", dir: "auto" }, choice.content);
  const calls = choice.calls.map(callView);
  const node = make("div", { className: "turn" }, text, ...calls.map((call) => call.node));

  // The count shows that the model is at work while the reasoning is folded.
  function countReasoning() {
    summary.textContent = `Reasoning, ${choice.reasoning.length} characters`;
    if (!fold.parentNode) node.prepend(fold);
  }
  if (choice.reasoning) countReasoning();

  return {
    node,
    resultBoxes: () => [...node.querySelectorAll("textarea")],
    add({ content, reasoning_content: reasoning, tool_calls: pieces }) {
      if (reasoning) {
        choice.reasoning += reasoning;
        thought.append(reasoning);
        countReasoning();
      }
      if (content) {
        choice.content += content;
        text.append(content);
      }
      for (const { index, id, function: called } of pieces ?? []) {
        if (!calls[index]) {
          choice.calls[index] = { id, name: called.name, arguments: "", result: "" };
          calls[index] = callView(choice.calls[index]);
          node.append(calls[index].node);
        }
        calls[index].add(called?.arguments ?? "");
      }
    },
    end: () => calls.forEach((call) => call.end()),
  };
}

function callView(call) {
  const written = make("pre", {}, call.arguments);
  const node = make("div", { className: "call" }, make("small", {}, "Calls "), make("b", {}, call.name), written);
  return {
    node,
    add(piece) {
      call.arguments += piece;
      written.append(piece);
    },
    end() {
      if (!isJson(call.arguments)) return node.append(make("small", {}, "This call is incomplete, so it is left out."));
      const box = make("textarea", { rows: 2, value: call.result, dir: "auto", placeholder: "What the tool returns" });
      box.oninput = () => (call.result = box.value);
      node.append(make("label", {}, `Result of ${call.name}`, box));
    },
  };
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
