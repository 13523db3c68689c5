// Draws pushed figures with Plotly: only those in view, in the current colours, all on one step axis.
(() => {
  const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
  const MARGIN = { l: 54, r: 14, t: 8, b: 24 };
  const STEP_AXIS = { showgrid: false, showline: true, showspikes: false, tickangle: 0 };
  const touch = matchMedia("(pointer: coarse)");
  const figures = new Map();
  const drawn = new WeakMap();
  const watched = new Set();
  const visible = new Set();
  let reported = null;
  let dragging = false;
  let scheduled = false;

  const charts = {
    onView() {},
    onZoom() {},

    // Null leaves the choice to the collector, until a new page's charts are on the screen.
    inView: () => (document.hidden ? [] : reported),

    put(key, figure) {
      figures.set(key, figure);
      schedule();
    },

    forget() {
      figures.clear();
      reported = null;
      for (const plot of watched) clear(plot);
    },

    scan() {
      for (const plot of watched) {
        if (plot.isConnected && plot.dataset.chart) continue;
        for (const set of [watched, visible]) set.delete(plot);
        for (const observer of [scrolling, sizing]) observer.unobserve(plot);
        clear(plot);
      }
      for (const plot of document.querySelectorAll("[data-chart]")) {
        if (drawn.has(plot) && drawn.get(plot).key !== plot.dataset.chart) clear(plot);
        if (watched.has(plot)) continue;
        watched.add(plot);
        for (const observer of [scrolling, sizing]) observer.observe(plot);
      }
      report();
    },
  };

  const scrolling = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) visible[isIntersecting ? "add" : "delete"](target);
      report();
    },
    { rootMargin: "80px" },
  );
  const sizing = new ResizeObserver(schedule);

  function report() {
    const keys = [...visible].map((plot) => plot.dataset.chart).sort();
    if (keys.length && String(keys) !== String(reported)) {
      reported = keys;
      charts.onView();
    }
    schedule();
  }

  function clear(plot) {
    if (!drawn.delete(plot)) return;
    Plotly.purge(plot);
    delete plot.dataset.drawn;
    describe(plot, {});
  }

  function schedule() {
    if (!scheduled) setTimeout(drawNext);
    scheduled = true;
  }

  const look = (plot) => `${document.documentElement.dataset.mantineColorScheme} ${plot.clientWidth} ${plot.clientHeight}`;

  // One chart a task, the longest-waiting first, so that clicks get through and none starves.
  function drawNext() {
    scheduled = false;
    if (!window.Plotly || dragging) return;
    const stale = [...visible].filter((plot) => {
      const figure = figures.get(plot.dataset.chart);
      return figure && (drawn.get(plot)?.figure !== figure || drawn.get(plot).look !== look(plot));
    });
    if (!stale.length) return;
    schedule();
    draw(stale.sort((a, b) => (drawn.get(a)?.at ?? 0) - (drawn.get(b)?.at ?? 0))[0]);
  }

  function draw(plot) {
    const key = plot.dataset.chart;
    const figure = figures.get(key);
    const fresh = !drawn.has(plot);
    drawn.set(plot, { key, figure, look: look(plot), at: performance.now() });
    const style = getComputedStyle(plot);
    const [text, muted, grid, surface] = ["text", "muted", "grid", "surface"].map((name) =>
      style.getPropertyValue(`--${name}`),
    );
    const axis = { gridcolor: grid, zeroline: false, automargin: false, ticks: "", layer: "below traces", ticklabelstandoff: 4 };
    const { xaxis, yaxis, ...rest } = structuredClone(figure.layout);
    const layout = {
      ...rest,
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: MARGIN,
      showlegend: false,
      // On a phone a drag has to scroll the page.
      dragmode: touch.matches ? false : "zoom",
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: style.fontFamily, size: 11, color: muted },
      hoverlabel: { bgcolor: surface, bordercolor: grid, font: { color: text, size: 12 }, namelength: -1 },
      xaxis: { ...axis, ...STEP_AXIS, linecolor: grid, nticks: Math.ceil(plot.clientWidth / 70), ...xaxis },
      yaxis: { ...axis, fixedrange: true, nticks: 6, ...yaxis },
    };
    Plotly.react(plot, figure.data, layout, CONFIG);
    plot.dataset.drawn = figure.empty ? "empty" : "yes";
    describe(plot, figure);
    if (fresh) listen(plot);
  }

  function describe(plot, { latest = "", legend = [] }) {
    const card = plot.parentElement;
    card?.querySelector(".latest")?.replaceChildren(latest);
    card?.querySelector(".legend")?.replaceChildren(
      ...legend.map(([label, color]) => {
        const entry = Object.assign(document.createElement("span"), { className: "entry" });
        const swatch = document.createElement("i");
        swatch.style.background = color;
        entry.append(swatch, label);
        return entry;
      }),
    );
  }

  function listen(plot) {
    plot.on("plotly_relayout", (change) => {
      const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (from === undefined || to === undefined) return;
      // Every chart shows the new range at once, with the points that it has, until the detail arrives.
      for (const [key, figure] of figures) {
        const xaxis = { ...figure.layout.xaxis, range: [from, to] };
        figures.set(key, { ...figure, layout: { ...figure.layout, xaxis } });
      }
      schedule();
      charts.onZoom(Math.max(0, Math.floor(from)), Math.max(1, Math.ceil(to)));
    });
  }

  // The same step is marked in every chart. They share their range and margins, so one fraction places it.
  function pointAt(event) {
    const box = event.target.closest?.(".plot")?.getBoundingClientRect();
    const fraction = box ? (event.clientX - box.left - MARGIN.l) / (box.width - MARGIN.l - MARGIN.r) : -1;
    for (const plot of visible) {
      const inside = fraction >= 0 && fraction <= 1;
      const x = MARGIN.l + fraction * (plot.clientWidth - MARGIN.l - MARGIN.r);
      plot.style.setProperty("--pointer", inside ? `${x}px` : "-9px");
    }
  }

  document.addEventListener("pointermove", pointAt);
  // The browser's own count of clicks. Plotly times them as it handles them, and so misses them on a busy page.
  document.addEventListener("mousedown", (event) => event.detail === 2 && event.target.closest(".plot") && charts.onZoom(null, null), true);
  // Redrawing would cut a zoom short.
  document.addEventListener("pointerdown", (event) => (dragging = Boolean(event.target.closest(".plot"))), true);
  for (const name of ["pointerup", "pointercancel"]) {
    document.addEventListener(name, () => {
      dragging = false;
      schedule();
    });
  }
  document.getElementById("plotly").addEventListener("load", schedule);
  new MutationObserver(schedule).observe(document.documentElement, { attributeFilter: ["data-mantine-color-scheme"] });

  window.steadyrun = { charts };
})();
