//! The status page, in headless Chromium. It leaves a screenshot in `target/tmp/status.png`.

use std::os::unix::fs::MetadataExt;

use tempfile::TempDir;
use tokio::process::Command;

use super::*;

#[tokio::test]
async fn the_page_shows_traffic_savings_and_slow_routes() {
    let top = &format!("{ADMIN}\nadmin.token = '{TOKEN}'");
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top, rules: SHOP, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    play(&mut client, &mut server).await;

    let page = render(&format!("http://admin:{TOKEN}@{}/", admin.0)).await;
    for part in [
        r#"role="status">live<"#,
        r#"<dd id="rate">0<"#,
        r#"<dd id="sessions">1<"#,
        r#"<dd id="replayed">1<"#,
        r#"<dd id="timeouts">1<"#,
        "<td>buy</td><td>2</td>",
        "<td>slow&lt;b&gt;*</td><td>1</td>",
    ] {
        assert!(page.contains(part), "no {part} in {page}");
    }
}

/// The document after three seconds of the page's own time.
async fn render(url: &str) -> String {
    let profile = TempDir::new().unwrap();
    let mut chromium = Command::new("chromium");
    if profile.path().metadata().unwrap().uid() == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .args(["--virtual-time-budget=3000", "--window-size=1000,800", "--dump-dom"])
        .arg(concat!("--screenshot=", env!("CARGO_TARGET_TMPDIR"), "/status.png"))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(url)
        .kill_on_drop(true);
    let output = soon(chromium.output()).await.expect("scripts/test installs chromium");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
