// The responses that rl kept, a rollout at a time.

// Control characters, which a young model draws often, are shown as their pictures.
function visibleText(text = "") {
  const pictured = text.replace(/[\0-\x08\x0b-\x1f]/g, (control) =>
    String.fromCharCode(0x2400 + control.charCodeAt(0)),
  );
  return text === "" ? element("pre.note", "(empty)") : element("pre", pictured.replaceAll("\x7f", "\u2421"));
}

function turnsOf({ prompt, label, responses }) {
  const turn = (heading, text) => element("div.turn", heading, visibleText(text));
  const rewards = responses.map(({ reward }) => reward);
  const isBest = (reward) => reward === Math.max(...rewards) && reward > Math.min(...rewards);
  return [
    turn(element("p.note", "prompt"), prompt),
    ...(label === undefined ? [] : [turn(element("p.note", "label"), label)]),
    ...responses.map(({ text, tokens, reward }) => {
      const score = element(isBest(reward) ? "b.best" : "b", formatNumber(reward ?? NaN, 3));
      return turn(
        element(
          "div",
          element("span.note", "reward "),
          score,
          tokens !== null && element("p.note", plural(tokens, "token")),
        ),
        text,
      );
    }),
  ];
}

function rolloutCard(run) {
  const body = element("div");
  const chooser = stepper(run.samples.length, (index) => {
    const sample = run.samples[index];
    body.replaceChildren(...turnsOf(sample));
    return `rollout ${formatWhole(sample.rollout)}`;
  });
  return {
    run,
    node: element("div.card", element("div.heading", element("h3", swatch(run), run.name), chooser), body),
  };
}

function rolloutSection(runs) {
  const parts = runs.filter((run) => run.samples.length > 0).map(rolloutCard);
  const cards = element("div.cards.wide", ...parts.map((part) => part.node));
  return { parts, node: parts.length > 0 && element("section.rollouts", element("h2", "Sample rollouts"), cards) };
}
