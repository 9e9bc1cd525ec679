//! The status page, in headless Chromium. It leaves screenshots in `target/tmp`.

use std::{process::Stdio, time::SystemTime};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::*;

/// A browser with the page open. It ends once it is dropped, which closes its input.
struct Page {
    node: Child,
    results: Lines<BufReader<ChildStdout>>,
}

impl Page {
    fn open(url: &str) -> Self {
        let mut command = Command::new("node");
        command
            .args(["page.mjs", url])
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stock"));
        let mut node = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { results: BufReader::new(node.stdout.take().unwrap()).lines(), node }
    }

    /// Runs the body of a function of Playwright's `page`, and of what the page has been `seen` to do.
    async fn run(&mut self, script: &str) -> Value {
        let line = format!("{}\n", json!(script));
        self.node.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        let result = soon(self.results.next_line()).await.unwrap();
        let mut result: Value = result.expect("run `npm ci` in tests/stock first").parse().unwrap();
        assert!(result["error"].is_null(), "{script}: {}", result["error"]);
        result["value"].take()
    }

    /// Waits for an element whose text matches a regular expression.
    async fn shows(&mut self, selector: &str, pattern: &str) {
        let (selector, pattern) = (json!(selector), json!(pattern));
        let found = format!("page.locator({selector}, {{ hasText: new RegExp({pattern}, 's') }})");
        self.run(&format!("await {found}.first().waitFor()")).await;
    }

    async fn has_drawn(&mut self, path: &str) {
        self.run(&format!("await page.waitForSelector('#{path}[d^=M]', {{ state: 'attached' }})"))
            .await;
    }

    /// Takes a screenshot at two widths, at neither of which the page may scroll sideways.
    async fn assert_fits(&mut self, name: &str) {
        for width in [320, 1200] {
            let path = json!(format!("{}/{name}-{width}.png", env!("CARGO_TARGET_TMPDIR")));
            let script = format!(
                "await page.setViewportSize({{ width: {width}, height: 800 }});
                 await page.screenshot({{ path: {path}, fullPage: true }});
                 return [await page.evaluate('document.documentElement.scrollWidth'), seen.errors]"
            );
            assert_eq!(self.run(&script).await, json!([width, []]));
        }
    }
}

#[tokio::test]
async fn the_page_shows_each_proxys_routes_and_answers_a_ticket() {
    let top = &format!("{ADMIN}\nadmin.token = '{TOKEN}'");
    let other_server = Server::start();
    let rules = &format!(
        "name = 'shop'\n{SHOP}\n[[proxy.route]]\nmatch = 'pay'\ndedup = {{ by = 'id' }}
         [[proxy]]\nname = 'arena'\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://{}'
         protocol = 'json-rpc'\nmode = 'observe'",
        other_server.address()
    );
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect_to("/?token=secret-of-ann").await;
    play(&mut client, &mut server).await;
    for id in 10..62 {
        assert_runs(&mut client, &mut server, request_with(id, "pay", json!([id / 2])), "done")
            .await;
    }
    let long_name = format!("<img src=x onerror=alert(1)>{}", "W".repeat(300));
    round_trip(&mut client, &mut server, 70, &long_name).await;
    let arena = dial(rig.sidecar.addresses("ws")[1]).await;
    let (other, mut other_end) = tokio::join!(Socket::connect(arena, "ws://game.test/"), async {
        Socket::accept(other_server.accept().await).await
    });
    let (mut other, _) = other.unwrap();
    other.send(json!([request(1, "buy"), request(2, "buy"), request(3, "buy")])).await;
    other_end.recv().await;

    // The page's probes connect to the servers, so it opens only now that the players have.
    let mut page = Page::open(&format!("http://admin:{TOKEN}@{}/", admin.0));
    page.shows("#state", "^live$").await;
    for (selector, pattern) in [
        ("#routes tr", "^buyshop2"),
        ("#routes tr", "^buyarena3"),
        ("#routes th", "^slow<b>client-text"),
        ("#routes th", "^<img src=x"),
        ("#advice pre", "match = \"buy\"\ndedup"),
        ("#sessions", "^2$"),
        ("#stopped", "^1$"),
        ("#timeouts", "^1$"),
        ("#peak", "^[0-9]+/s$"),
    ] {
        page.shows(selector, pattern).await;
    }
    page.has_drawn("traffic").await;

    // The browser is in Tokyo, nine hours ahead of UTC.
    let now = humantime::format_rfc3339(SystemTime::now() + std::time::Duration::from_hours(9));
    let search = |time: &str, route: &str| {
        format!(
            "await page.fill('#who', ' secret-of-ann '); await page.fill('#around', '{time}');
             await page.fill('#on-route', '{route}'); await page.click('#search button')"
        )
    };
    let now = &now.to_string()[..16];
    page.run(&search(now, "")).await;
    page.shows("#answer", "pay: 52 ran. An equal request ran twice.*54 guarded.*newest 50").await;
    page.run("await page.click('#older')").await;
    page.shows("#history tr:nth-child(54)", "^buy.*Ran.*delivered.*equal to 1 other row").await;
    page.run(&search("2020-01-01T12:00", "")).await;
    page.shows("#answer", "No guarded request was found.*incomplete").await;
    page.run(&search("", "buy")).await;
    page.shows("#answer", "buy: 1 ran, 1 stopped as a duplicate").await;
    page.shows("#history tr:first-child", "Stopped as a duplicate").await;

    assert_eq!(page.run("return page.locator('img, b').count()").await, 0);
    assert!(!page.run("return [page.url(), seen.urls]").await.to_string().contains("secret-of"));
    page.assert_fits("status").await;
}

#[tokio::test]
async fn the_page_is_live_only_while_all_is_well() {
    let mut redis = redis::Redis::start("").await;
    let top = &format!("state = '{}'\ndrain = '5min'\n{ADMIN}", redis.url());
    let rules = "protocol = 'json-rpc'";
    let (mut rig, admin) = AdminPort::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    let mut page = Page::open(&format!("http://{}/", admin.0));
    page.shows("#state", "^live$").await;

    // A stopped process leaves each poll hanging.
    rig.sidecar.signal("STOP").await;
    page.shows("body.stale #state", "^no answer from the sidecar; these figures are from").await;
    page.has_drawn("silences").await;
    rig.sidecar.signal("CONT").await;
    page.shows("body:not(.stale) #state", "^live$").await;

    rig.server.go_down();
    page.shows("#state", "^game server down$").await;
    page.has_drawn("outages").await;
    redis.kill().await;
    std::fs::write(rig.sidecar.path("tideover.toml"), "'<b>' = 1").unwrap();
    page.shows("#health", "Game serverdown.*Storefailing.*Redis.*Configurationrejected.*<b>").await;

    client.send(request(1, "hang")).await;
    server.recv().await;
    rig.sidecar.signal("TERM").await;
    page.shows("#state", "^draining, ").await;
    page.assert_fits("status-trouble").await;
    rig.sidecar.kill().await;
    page.shows("#state", "^no answer from the sidecar").await;
}
