// Users' text enters the page only as text nodes.
(() => {
  const data = JSON.parse(document.getElementById("routes").textContent);
  const unpack = (text, Type) => new Type(Uint8Array.from(atob(text || ""), (c) => c.charCodeAt(0)).buffer);
  const bytes = unpack(data.bytes, Uint8Array), ends = unpack(data.ends, Uint32Array);
  const stretches = unpack(data.stretches, Uint16Array), shown = unpack(data.shown, Uint16Array);
  const shownDomains = unpack(data.shownDomains, Uint8Array);
  const TYPES = { load: Uint32Array, reap: Float32Array, use: Uint8Array, shares: Uint8Array };
  const CONTEXT = 8;
  let layer, expert, token = null;

  function make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  // A token may hold part of a character, which then goes with the token that begins it.
  function spell(first, stop) {
    const edge = (row) => {
      let at = row ? ends[row - 1] : 0;
      while (at < bytes.length && (bytes[at] & 0xc0) === 0x80) at++;
      return at;
    };
    return new TextDecoder().decode(bytes.subarray(edge(first), edge(stop))).replaceAll("\n", "↵");
  }

  function inContext(row) {
    let first = row, stop = row + 1;
    while (first > row - CONTEXT && stretches[first - 1] === stretches[row]) first--;
    while (stop <= row + CONTEXT && stretches[stop] === stretches[row]) stop++;
    return [spell(first, row), make("mark", {}, spell(row, row + 1) || "·"), spell(row + 1, stop)];
  }

  const routeOf = (place) => {
    const k = layer.ids.length / shown.length;
    const route = Array.from({ length: k }, (_, n) => [layer.ids[place * k + n], layer.shares[place * k + n] / 255]);
    return route.filter(([, share]) => share);
  };
  const row = (...cells) => make("tr", {}, ...cells.map((own) => make("td", { className: "text" }, ...[own].flat())));
  const table = (titles, rows) => make("table", {},
    make("thead", {}, make("tr", {}, ...titles.map((title) => make("th", { className: "text" }, title)))), ...rows);

  function showExpert() {
    const reap = layer.reap[expert], rank = 1 + layer.reap.filter((other) => other > reap).length;
    const about = `Expert ${expert} of layer ${layer.number}: chosen ${layer.load[expert].toLocaleString("en")} times` +
      (isNaN(reap) ? "." : `. REAP ${reap.toPrecision(3)}, rank ${rank} of ${layer.load.length}.`);
    const uses = data.domains.map((_, n) => (layer.use[n * layer.load.length + expert] / 16) ** 2);
    const bar = (use) => make("meter", { max: Math.max(2, ...uses), value: use });
    const tops = Array.from(layer.topRows.keys()).slice(expert ? layer.topEnds[expert - 1] : 0, layer.topEnds[expert]);
    detail.replaceChildren(
      make("p", {}, about),
      table(["Domain", "Use, against an even share"], uses.map((use, n) => row(data.domains[n], [bar(use), ` ${use.toFixed(1)} ×`]))),
      tops.length ? table(["Times", "Top token, in context"], tops.map((n) => row(`${layer.topCounts[n]}`, inContext(layer.topRows[n])))) : "");
  }

  function showTexts() {
    texts.replaceChildren();
    shown.forEach((at, place) => {
      if (stretches[at] !== stretches[shown[place - 1]]) {
        texts.append(make("p", {}, make("small", {}, data.domains[shownDomains[place]])));
      }
      const route = routeOf(place), className = route.some(([id]) => id === expert) ? "chose" : "";
      const title = route.map(([id]) => id).join(", "), onclick = () => show(expert, place);
      const span = make("span", { className, title, onclick }, spell(at, at + 1) || "·");
      span.classList.toggle("picked", place === token);
      texts.lastChild.append(span);
    });
    const button = ([id, share]) => make("button", { onclick: () => show(id, token) }, `${id}: ${Math.round(100 * share)}%`);
    const hint = shown.length ? "Marked tokens below chose this expert." : "";
    chosen.replaceChildren(...(token === null ? [hint] : ["The outlined token's experts: ", ...routeOf(token).map(button)]));
  }

  function show(newExpert, newToken) {
    [expert, token] = [newExpert, newToken];
    const route = new Set(token === null ? [] : routeOf(token).map(([id]) => id));
    Array.from(grid.children, (own, id) => (own.className = id === expert ? "picked" : route.has(id) ? "chose" : ""));
    showExpert();
    showTexts();
  }

  function showLayer() {
    const own = data.layers[select.selectedIndex];
    layer = { number: own.layer };
    for (const name of ["load", "reap", "use", "topEnds", "topRows", "topCounts", "ids", "shares"]) {
      layer[name] = unpack(own[name], TYPES[name] || Uint16Array);
    }
    const most = Math.max(1, ...layer.load);
    grid.replaceChildren(...Array.from(layer.load, (load, id) => make("button", {
      title: `expert ${id}: ${load}`, onclick: () => show(id, token),
      style: `background: hsl(205 70% ${96 - 66 * Math.sqrt(load / most)}%)`,
    })));
    show(layer.load.indexOf(most), token);
  }

  const select = make("select", { onchange: showLayer }, ...data.layers.map((own) => make("option", {}, `layer ${own.layer}`)));
  const [grid, detail, chosen, texts] = ["grid", "detail", "chosen", "texts"].map((className) => make("div", { className }));
  document.getElementById("explorer").append(select, grid, detail, chosen, texts);
  showLayer();
})();
