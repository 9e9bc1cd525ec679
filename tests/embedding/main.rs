//! The edge inside games. Those in `games` are programs that use the library as it is shipped.

#[macro_use]
#[path = "../e2e/support.rs"]
mod support;

mod configured;
mod csharp;
mod programs;
mod script;
mod wrapped;
