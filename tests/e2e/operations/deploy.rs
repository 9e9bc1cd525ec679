//! The files in `deploy/` and the manual, held against the binary and Prometheus's own checker.

use std::{collections::BTreeSet, fs, path::Path};

use tempfile::TempDir;
use tokio::process::Command;

use super::*;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("tideover_")).collect()
}

pub async fn promtool(arguments: &str, input: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let mut command = Command::new("promtool");
    command.args(arguments.split(' ')).stdin(file.reopen().unwrap());
    let output = command.output().await.expect("scripts/test installs promtool");
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn the_alerts_and_the_dashboard_are_valid_queries() {
    let alerts = read("deploy/alerts.yaml");
    promtool("check rules /dev/stdin", &alerts).await;
    for name in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(read("docs/operations.md").contains(name), "the manual lacks {name}");
    }

    let dashboard = read("deploy/dashboard.json").replace("$__rate_interval", "5m");
    let dashboard: Value = dashboard.parse().unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).enumerate();
    let rules: Vec<_> = targets
        .map(|(number, target)| json!({ "record": format!("q{number}"), "expr": target["expr"] }))
        .collect();
    let groups = json!({ "groups": [{ "name": "dashboard", "rules": rules }] });
    promtool("check rules /dev/stdin", &groups.to_string()).await;
}

#[tokio::test]
async fn only_a_sidecar_is_reported_down_whatever_its_job() {
    let series = |name: &str, instance: &str, values: &str| {
        let series = format!("{name}{{job='kubernetes-pods',instance='{instance}'}}");
        json!({ "series": series, "values": values })
    };
    let alert = json!({
        "exp_labels": { "severity": "critical", "job": "kubernetes-pods", "instance": "sidecar" },
        "exp_annotations": {
            "summary": "sidecar does not answer scrapes.",
            "description": "Its players are probably cut off. Read the last lines of its log, and \
                            check whether it ran out of memory.",
        },
    });
    let test = json!({
        "rule_files": [concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts.yaml")],
        "tests": [{
            "interval": "1m",
            "input_series": [
                series("up", "sidecar", "1 0x30"),
                series("tideover_config_valid", "sidecar", "1 stale"),
                series("up", "other", "1 0x30"),
                series("up", "drained", "1x15 0x15"),
                series("tideover_config_valid", "drained", "1x15 stale"),
                series("tideover_draining", "drained", "0x14 1 stale"),
            ],
            "alert_rule_test": [{ "eval_time": "20m", "alertname": "TideoverDown", "exp_alerts": [alert] }],
        }],
    });
    promtool("test rules /dev/stdin", &test.to_string()).await;
}

#[tokio::test]
async fn the_compose_configuration_can_be_watched_and_drained() {
    let server = Server::start();
    let (_reservation, port) = redis::reserve_port();
    let config = read("deploy/config/tideover.toml")
        .replace(":9901", &format!(":{port}"))
        .replace("0.0.0.0:7000", "127.0.0.1:0")
        .replace("game:9000", &server.address().to_string())
        .replace("${ADMIN_TOKEN}", TOKEN);
    let mut sidecar = Sidecar::start(&config).await;
    let (admin, bearer) = (AdminPort(([127, 0, 0, 1], port).into()), format!("Bearer {TOKEN}"));
    assert_eq!(admin.call("GET /", &[("authorization", &bearer)]).await.0, 200);
    assert!(tideover(&sidecar.path("")).arg("drain").status().await.unwrap().success());
    assert!(sidecar.exit().await.success());
}

#[tokio::test]
async fn every_metric_that_they_name_is_really_exported() {
    let rules =
        &format!("limits.handshake = '1s'\n{SHOP}\n[[proxy.route]]\nmatch = 'chat'\nrate = '1/h'");
    let redis = redis::Redis::start("").await;
    let top = &format!("state = '{}'\n{ADMIN}", redis.url());
    let (mut rig, admin) = AdminPort::with(Mode::Quic, Setup { top, rules, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect_to("/?token=secret-of-ann").await;
    play(&mut client, &mut server).await;

    // Now a little of every trouble.
    drop(redis);
    client.send(request_with(5, "buy", json!(["shield"]))).await;
    for _ in 0..2 {
        client.send(notification("chat", json!([]))).await;
    }
    let solo = rig.sidecar.address("ws");
    drop(rig.connect_at(solo, "/").await);
    let _stranger = dial(rig.sidecar.address("link")).await;
    rig.server.go_down();
    let _ = Socket::connect(dial(solo).await, "ws://game.test/").await;
    rig.network.stall();
    server.send(notification("news", json!([]))).await;
    admin.wait_for_metric("tideover_sessions_held 1").await;
    rig.network.resume();

    let sources = ["deploy/alerts.yaml", "deploy/dashboard.json"].map(read);
    let named: BTreeSet<_> = sources.iter().flat_map(|text| metric_names(text)).collect();
    eventually(async || {
        let metrics = admin.metrics().await;
        let missing = &named - &metric_names(&metrics);
        println!("not exported yet: {missing:?}");
        missing.is_empty()
    })
    .await;
    promtool("check metrics", &admin.metrics().await).await;
}

#[test]
fn the_manual_lists_every_metric() {
    let (manual, described) = (read("docs/operations.md"), read("src/telemetry/metrics.rs"));
    assert_eq!(metric_names(&manual), metric_names(&described));
}

#[tokio::test]
async fn the_configurations_in_them_pass_check() {
    let in_manifests = ["deploy/kubernetes.yaml", "deploy/agones.yaml"].map(|path| {
        let manifest = read(path);
        manifest.split_once("tideover.toml: |").unwrap().1.split("---").next().unwrap().to_owned()
    });
    let files = ["deploy/tideover.toml", "deploy/config/tideover.toml"].map(read);
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    tideover(folder.path()).args(["keygen", "link"]).output().await.unwrap();
    fs::rename(path("link/cert.pem"), path("link/tls.crt")).unwrap();
    fs::rename(path("link/key.pem"), path("link/tls.key")).unwrap();
    for config in in_manifests.iter().chain(&files) {
        fs::write(path("tideover.toml"), config).unwrap();
        let check = tideover(folder.path()).arg("check").env("ADMIN_TOKEN", TOKEN).output().await;
        assert!(check.as_ref().unwrap().status.success(), "{check:?}");
    }
}
