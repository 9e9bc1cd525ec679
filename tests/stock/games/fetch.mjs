import { serveSockets } from "./mock.mjs";

export function serve(shop) {
  const answer = async (request, response) => {
    response.end(JSON.stringify(await shop.routes[request.url.slice(1)]()));
  };
  return serveSockets(shop, () => {}, answer);
}

export function connect(address) {
  const headers = { Authorization: "Bearer ann-secret" };
  return {
    async call(route, body) {
      const options = { method: "POST", headers, body: JSON.stringify(body) };
      return (await fetch(`http://${address}/${route}`, options)).json();
    },
  };
}
