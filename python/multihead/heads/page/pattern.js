// A head's weights on a text: as a map, and as highlights and arcs over the tokens.

class Pattern {
  static async unpack(pattern) {
    const bytes = Uint8Array.from(atob(pattern.packed), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const planes = new Uint8Array(await new Response(stream).arrayBuffer());
    return Object.assign(new Pattern(), pattern, { planes, length: pattern.pieces.length });
  }

  // The query's keys, strongest first.
  row(head, query) {
    const { planes, top } = this;
    const plane = planes.length / 3;
    const first = (head.index * this.length + query) * top;
    const row = [];
    for (let at = first; at < first + top && planes[at] > 0; at++) {
      const key = planes[plane + at] + 256 * planes[2 * plane + at];
      row.push({ key, weight: (planes[at] / 255) ** 2 });
    }
    return row;
  }

  // A pixel that covers several weights shows the largest, so that thin lines survive.
  paint(canvas, head, colour, pixels) {
    const size = (canvas.width = canvas.height = Math.min(pixels, this.length));
    const context = canvas.getContext("2d");
    const image = context.createImageData(size, size);
    const pixel = (token) => Math.floor((token * size) / this.length);
    for (let query = 0; query < this.length; query++) {
      for (const { key, weight } of this.row(head, query)) {
        const alpha = 4 * (pixel(query) * size + pixel(key)) + 3;
        image.data[alpha] = Math.max(image.data[alpha], 255 * weight ** 0.6);
      }
    }
    context.putImageData(image, 0, 0);
    context.globalCompositeOperation = "source-in";
    context.fillStyle = colour;
    context.fillRect(0, 0, size, size);
  }

  // The query with the strongest link to another word, from the later part of the start.
  tellingQuery(head) {
    const end = Math.min(this.length, 120);
    let best = { query: end - 1, weight: 0 };
    for (let query = end >> 2; query < end; query++) {
      const isWord = (key) => key > 0 && key !== query && !this.special.includes(key);
      const weight = this.row(head, query).find(({ key }) => isWord(key))?.weight ?? 0;
      if (weight > best.weight && !this.special.includes(query)) best = { query, weight };
    }
    return best.query;
  }
}

class PatternView {
  spans = [];
  marked = [];

  constructor() {
    const text = byId("text");
    text.onpointerover = ({ target }) => {
      if (target.dataset.index) this.focus(Number(target.dataset.index));
    };
    text.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.focus(this.query + step, true);
    };
    byId("map").onpointermove = ({ offsetY, target }) => {
      this.focus(Math.floor((offsetY / target.clientHeight) * this.pattern.length), true);
    };
    new ResizeObserver(() => this.pattern && this.focus(this.query)).observe(text);
  }

  show(pattern, head) {
    if (pattern !== this.pattern) this.layOut(pattern);
    Object.assign(this, { pattern, head });
    pattern.paint(byId("map"), head, colourOfHead(head), 230);
    this.focus(pattern.query ?? pattern.tellingQuery(head), true);
  }

  layOut({ pieces, special, top, omitted, length }) {
    const nodes = [];
    this.spans = pieces.map((piece, index) => {
      // The space before a word stays outside its highlight.
      const [, gap, word] = piece.match(/^(\s+(?=\S)|)(.*)$/s);
      const span = element("span", { className: special.includes(index) ? "special" : "" }, word);
      span.dataset.index = index;
      nodes.push(gap, span);
      return span;
    });
    byId("text").replaceChildren(...nodes);
    byId("pattern-note").textContent = [
      "Point at a token to see where it looks.",
      top < length ? `Each keeps its ${top} strongest keys.` : "",
      omitted ? `The text goes on for ${omitted.toLocaleString("en")} tokens: scored, not drawn.` : "",
    ].join(" ");
  }

  focus(query, reveal = false) {
    const { pattern, spans } = this;
    this.query = query = Math.min(Math.max(query, 0), pattern.length - 1);
    const row = pattern.row(this.head, query);

    for (const span of this.marked) span.classList.remove("key", "strong", "query");
    this.marked = [spans[query], ...row.map(({ key }) => spans[key])];
    spans[query].classList.add("query");
    for (const { key, weight } of row) {
      tint(spans[key], null, weight ** 0.7).classList.add("key");
      spans[key].classList.toggle("strong", weight > 0.6);
    }

    const share = (tokens) => `${(100 * tokens) / pattern.length}%`;
    Object.assign(byId("map-row").style, { top: share(query), height: share(1) });
    const token = (index) => element("bdi", {}, pattern.pieces[index].trim() || "·");
    const keys = row.slice(0, 3).map(({ key, weight }) => [token(key), element("span", {}, weight.toFixed(2))]);
    byId("readout").replaceChildren(token(query), " looks at ", ...keys.flat());
    this.drawArcs(row);

    const scroller = byId("text-scroller");
    if (reveal) scroller.scrollTop = spans[query].offsetTop - 0.7 * scroller.clientHeight;
  }

  drawArcs(row) {
    const arcs = byId("arcs");
    const origin = arcs.getBoundingClientRect();
    const anchor = (index) => {
      const box = this.spans[index].getClientRects()[0];
      return { x: box.left + box.width / 2 - origin.left, y: box.top - origin.top, height: box.height };
    };
    const from = anchor(this.query);
    const strong = row.filter(({ key, weight }) => key !== this.query && weight >= 0.05);
    const paths = strong.map(({ key, weight }) => {
      const to = anchor(key);
      // Along a line the arc rises above it. Between lines it joins the edges that face each other.
      const apart = Math.abs(to.y - from.y) > from.height / 2;
      const [start, end] = [[from, to], [to, from]].map(([near, far]) => {
        const down = apart && far.y > near.y;
        const y = down ? near.y + near.height : near.y;
        const reach = apart ? Math.abs(far.y - near.y) / 2 : Math.min(10 + Math.abs(far.x - near.x) / 9, 26);
        return { point: `${near.x} ${y}`, control: `${near.x} ${down ? y + reach : y - reach}` };
      });
      const path = document.createElementNS(arcs.namespaceURI, "path");
      path.setAttribute("d", `M${start.point} C${start.control} ${end.control} ${end.point}`);
      Object.assign(path.style, { strokeWidth: 1 + 2 * weight, opacity: 0.25 + 0.4 * weight });
      return path;
    });
    arcs.replaceChildren(...paths);
  }
}
