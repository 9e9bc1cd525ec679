/**
 * A setting that most tests change, to make heartbeats quick or a client patient. With
 * `STOCK_DEFAULTS` set, it has its `stock` value, where `undefined` leaves it to the framework.
 */
export const tuned = (forTests, stock) => (process.env.STOCK_DEFAULTS ? stock : forTests);
