//! `tideover demo`: one scripted game on a bad network, played direct, solo and paired.

pub mod relay;
