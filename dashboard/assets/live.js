// Keeps the page in step with the collector: sends the address and the charts in view, and applies what is pushed.
(() => {
  const root = document.documentElement;
  const home = root.dataset.home;
  const SILENT_SECONDS = 8;
  const RETRY_MS = 1000;
  const SIGNED_OUT = 1008;
  const { charts } = window.steadyrun;

  let socket = null;
  let turn = 0;
  let typed = false;
  let path = location.pathname;
  let heardAt = Date.now();
  // Counted in ticks, since time in which this tab was frozen says nothing about the collector.
  let silentSeconds = 0;
  let clockAhead = 0;
  let pending = {};

  const setProps = (id, props) => window.dash_clientside.set_props(id, props);

  function ask() {
    if (socket?.readyState !== WebSocket.OPEN) return;
    socket.send(JSON.stringify({ url: location.pathname + location.search, turn, typed, charts: charts.inView() }));
  }

  function moved(byTyping = false) {
    if (path !== location.pathname) charts.forget();
    path = location.pathname;
    turn += 1;
    typed = byTyping;
    ask();
  }

  function setParameters(changes, byTyping = false) {
    const url = new URL(location);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null || value === "") url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    }
    history.replaceState(null, "", url);
    moved(byTyping);
  }

  function connect() {
    const mine = (socket = new WebSocket(`${location.origin.replace("http", "ws")}${home}live`));
    silentSeconds = 0;
    mine.onopen = () => moved();
    mine.onmessage = (event) => mine === socket && receive(JSON.parse(event.data));
    mine.onclose = (event) => mine === socket && lose(event.code === SIGNED_OUT);
  }

  async function lose(signedOut) {
    socket.close();
    socket = null;
    root.dataset.connection = "lost";
    showConnection();
    // A refused handshake looks like a dead server, so ask over HTTP which it is.
    const probe = () => fetch(`${home}assets/logo.svg`, { cache: "no-store", signal: AbortSignal.timeout(3000) });
    if (signedOut || (await probe().catch(() => null))?.status === 401) root.dataset.connection = "signed-out";
    else setTimeout(connect, RETRY_MS);
    showConnection();
  }

  function receive(message) {
    if (root.dataset.connection === "live") heardAt = Date.now();
    silentSeconds = 0;
    if (message.now) clockAhead = Date.now() / 1000 - message.now;
    if (message.slots) {
      root.dataset.connection = "live";
      document.title = `${message.title} · Steadyrun`;
      root.dataset.user = message.user;
      Object.assign(pending, message.slots);
      setTimeout(fillSlots);
    }
    if (message.figure && message.turn === turn) charts.put(message.key, message.figure);
    showConnection();
  }

  // The socket opens while Dash is still starting, so the first slots may have to wait for it.
  function fillSlots() {
    if (!document.getElementById("rest")) return;
    const slots = Object.entries(pending);
    pending = {};
    for (const [id, children] of slots) setProps(id, { children });
  }

  function write(element, text) {
    if (element && element.textContent !== text) element.textContent = text;
  }

  function showConnection() {
    const { connection, user } = root.dataset;
    const texts = {
      live: ["Live", ""],
      lost: ["Offline", `Connection lost. This page shows the state at ${absolute.format(heardAt)}. Reconnecting…`],
      "signed-out": ["Signed out", "Your token is no longer valid. Reload the page to sign in again."],
    }[connection] ?? ["Connecting", ""];
    write(document.getElementById("connection"), texts[0]);
    write(document.getElementById("offline"), texts[1]);
    write(document.getElementById("user"), user ?? "");
  }

  const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
  const absolute = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

  function ago(time) {
    const seconds = Date.now() / 1000 - clockAhead - time;
    const units = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
    const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? [];
    return unit ? relative.format(-Math.floor(seconds / length), unit).replace(".", "") : "just now";
  }

  function showTimes() {
    for (const element of document.querySelectorAll("time")) {
      const exact = absolute.format(1000 * (element.dataset.ago ?? element.dataset.clock));
      element.title = exact;
      write(element, element.dataset.ago ? ago(element.dataset.ago) : exact);
    }
    write(document.querySelector(".collector-url"), location.origin + home.slice(0, -"/ui/".length));
  }

  document.addEventListener("click", (event) => {
    const action = event.target.closest("[data-action]");
    if (action) act(JSON.parse(action.dataset.action));
    if (event.target.closest("[data-close]")) closeDialogs();
    const link = event.target.closest("a[href]:not([download])");
    const elsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
    if (!link || elsewhere || !link.href.startsWith(location.origin + home)) return;
    event.preventDefault();
    if (link.pathname !== location.pathname || link.closest(".pager")) scrollTo(0, 0);
    history.pushState(null, "", link.href);
    moved();
  });

  function act(action) {
    // The time makes a second click on the same button a change too.
    if (root.dataset.connection === "live") return setProps("action", { data: { ...action, at: Date.now() } });
    const message = "Not sent: the collector cannot be reached.";
    setProps("notices", { sendNotifications: [{ action: "show", id: `${Date.now()}`, color: "red", message }] });
  }

  function closeDialogs() {
    for (const id of ["rollback", "stop"]) setProps(id, { opened: false });
  }

  addEventListener("popstate", () => {
    closeDialogs();
    moved();
  });
  document.addEventListener("visibilitychange", ask);

  window.dash_clientside = {
    ...window.dash_clientside,
    steadyrun: {
      setParameter() {
        const { inputs_list, triggered } = window.dash_clientside.callback_context;
        for (const { id, value } of inputs_list[0]) {
          const text = String(value ?? "");
          const touched = triggered.some((each) => each.prop_id.includes(`"${id.parameter}"`));
          if (touched && text !== (new URLSearchParams(location.search).get(id.parameter) ?? "")) {
            setParameters({ [id.parameter]: text, page: null }, id.parameter === "q");
          }
        }
      },
    },
  };

  // Plotly's own changes are many, and of no interest here.
  new MutationObserver((changes) => {
    if (changes.every((change) => change.target.parentElement?.closest(".plot"))) return;
    fillSlots();
    showConnection();
    showTimes();
    charts.scan();
  }).observe(document.body, { childList: true, subtree: true, attributeFilter: ["data-chart", "data-ago", "data-clock"] });

  setInterval(() => {
    showTimes();
    if (socket && ++silentSeconds > SILENT_SECONDS) lose(false);
  }, 1000);

  charts.onView = ask;
  charts.onZoom = (from, to) => setParameters({ from, to, last: null });
  connect();
})();
