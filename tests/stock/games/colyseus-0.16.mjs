import { colyseus } from "./colyseus-old.mjs";

export const { serve, connect } = colyseus("0.16");
