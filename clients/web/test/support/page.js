// What the tests' scripts use inside the page.

/** The next event of one type. */
window.next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

/** Resolves once the socket is open. Its messages and events are noted in `heard` and `events`. */
window.join = (url, protocols, Socket = WebSocket) =>
  new Promise((resolve, reject) => {
    const socket = Object.assign(new Socket(url, protocols), { heard: [], events: [] });
    socket.addEventListener("open", () => resolve(socket));
    socket.addEventListener("message", ({ data }) => socket.heard.push(data));
    socket.addEventListener("tideover", ({ detail }) => socket.events.push(detail.up ? "up" : "down"));
    socket.addEventListener("close", ({ code }) => {
      socket.events.push(`close ${code}`);
      reject(new Error(`${url} closed with ${code}`));
    });
  });

window.echo = async (socket, data) => {
  socket.send(data);
  return (await next(socket, "message")).data;
};

/** Waits until a socket's link is on this carrier. */
window.reach = async (socket, carrier) => {
  while (socket.link.carrier !== carrier) {
    if (socket.link.state === "direct") throw new Error("the socket has no link");
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
};
