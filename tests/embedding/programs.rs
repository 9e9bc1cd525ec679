//! Builds the library and the games.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

pub const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// The folder of the library, which is built as the manual says, but without optimisation.
pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    // ring's build script watches these, and would have everything above it compiled again.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    run(cargo.args("rustc --locked --lib --no-default-features --crate-type cdylib".split(' ')));
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("debug")
});

/// Runs a command that must succeed, by default in the checkout, and returns what it printed.
pub fn run(command: &mut Command) -> String {
    if command.get_current_dir().is_none() {
        command.current_dir(CHECKOUT);
    }
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}\n{printed}\n{errors}");
    printed.trim().into()
}

pub fn c_game(name: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    run(Command::new("cc")
        .args("-std=c11 -Wall -Wextra -Wpedantic -Werror -Isrc/edge".split(' '))
        .args([&format!("tests/embedding/games/{name}.c"), "-ltideover"])
        .args(["-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", LIBRARY.display())))
        .arg("-o")
        .arg(&program));
    program
}
