//! C# on Mono, from the Unity package's packed file. `scripts/test-platforms` tries the NuGet one.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;

use crate::{
    programs::{CHECKOUT, LIBRARY, run},
    script::{Game, Site},
};

const NATIVE: &str = "package/Plugins/linux-x64";

/// Returns a folder outside the checkout, with the unpacked package and the games' sources.
fn install() -> TempDir {
    let folder = TempDir::new().unwrap();
    let libraries = folder.path().join("libraries");
    fs::create_dir_all(libraries.join("linux-x64")).unwrap();
    // Without its symbols, it takes a moment to compress.
    let stripped = libraries.join("linux-x64/libtideover.so");
    run(Command::new("strip").arg(LIBRARY.join("libtideover.so")).arg("-o").arg(stripped));
    let pack = Path::new(CHECKOUT).join("clients/dotnet/pack");
    let packed = run(Command::new(pack).arg("unity").arg(libraries).arg(folder.path()));
    shell(&folder, &format!("tar -xzf {packed:?}; cp {CHECKOUT:?}/tests/embedding/games/*.cs ."));
    folder
}

fn shell(folder: &TempDir, line: &str) -> String {
    // Cargo's own path would let Mono find the library in the checkout.
    run(Command::new("sh").args(["-ec", line]).current_dir(folder).env_remove("LD_LIBRARY_PATH"))
}

/// Compiles all of the package, and a game, with these symbols defined.
fn compile(folder: &TempDir, symbols: &str) {
    let sources = "Game.cs UnityEngine.cs package/Runtime/*.cs";
    shell(folder, &format!("mcs -warn:4 -warnaserror -define:{symbols} {sources}"));
}

#[tokio::test]
async fn a_game_plays_from_the_package() {
    let (folder, site) = (install(), Site::start("wss").await);
    let print = format!("mono Game.exe '{}' print", site.url());
    let unchanged = format!("{} Direct", site.url());
    compile(&folder, "UNITY_5_3_OR_NEWER,UNITY_IOS,TIDEOVER_IOS");
    compile(&folder, "UNITY_5_3_OR_NEWER,UNITY_WEBGL");
    assert_eq!(shell(&folder, &format!("LD_LIBRARY_PATH={NATIVE} {print}")), unchanged);
    compile(&folder, "MONO");
    let without_library = shell(&folder, &print);
    assert!(without_library.starts_with(&format!("{unchanged} WARN")), "{without_library}");

    let root = folder.path();
    let line = format!("LD_LIBRARY_PATH={root:?}/{NATIVE} exec mono {root:?}/Game.exe \"$1\"");
    let mut game = Game::start(&site, &line).await;
    game.play(&site).await;
    game.quit().await;
}
