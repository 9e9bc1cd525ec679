/** Snapshots of about 8 kB, the same on every run, in which a hundred players wander. */
export function* states(count) {
  let seed = 1;
  const random = (below) => (seed = (seed * 48271) % 2147483647) % below;
  const players = Array.from({ length: 100 }, (_, id) => ({
    id,
    name: `player-${random(1e6)}`,
    x: random(1e5) / 100,
    y: random(1e5) / 100,
    health: 100,
    alive: true,
  }));
  for (let tick = 0; tick < count; tick++) {
    for (const player of players.filter(() => random(2))) {
      player.x = random(1e5) / 100;
      player.y = random(1e5) / 100;
    }
    yield structuredClone({ tick, players });
  }
}
