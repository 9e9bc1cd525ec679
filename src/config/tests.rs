use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use super::*;

const PROXY: &str = "[[proxy]]\nlisten = 'ws://0.0.0.0:7000'\nupstream = 'ws://127.0.0.1:9000'\n";
const EXAMPLE: &str = include_str!("../../config.example.toml");

fn parse(text: &str) -> Result<Config, String> {
    let lookup = |name: &str| (name == "PORT").then(|| "7001".to_owned());
    Config::build(text, Path::new("etc"), &lookup)
        .map_err(|mistake| mistake.locate(Path::new("t.toml"), text).to_string())
}

fn proxy(keys: &str) -> Result<Proxy, String> {
    Ok(parse(&format!("{PROXY}{keys}"))?.proxies.remove(0))
}

fn route(keys: &str) -> Result<Proxy, String> {
    proxy(&format!("protocol = 'json-rpc'\n[[proxy.route]]\nmatch = 'buy*'\n{keys}"))
}

fn between(listen: &str, upstream: &str) -> Result<Config, String> {
    parse(&format!("[[proxy]]\nlisten = {listen}\nupstream = {upstream}"))
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, String>, line: usize, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.starts_with(&format!("t.toml:{line}:")) && error.contains(cause), "{error}");
}

fn manual() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    pages
        .chain([root.join("README.md")])
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

#[test]
fn a_webhook_and_a_public_url_may_have_international_hosts() {
    let reports =
        |url: &str| parse(&format!("reports.webhook = '{url}'\n{PROXY}")).unwrap().reports;
    assert_eq!(
        reports("https://Bücher.example/a b"),
        reports("https://xn--bcher-kva.example/a%20b")
    );
    let edge = between("'ws://[::1]:0'", "'link://a:1'\npublic_url = 'wss://bücher.example'");
    let public_url = edge.unwrap().proxies.remove(0).public_url.unwrap();
    assert_eq!(public_url.host, "xn--bcher-kva.example");
}

#[test]
fn the_example_builds_its_rules() {
    let config = parse(EXAMPLE).unwrap();
    assert_eq!(config.state, State::Folder("etc/tideover-state".into()));
    assert_eq!(config.admin.unwrap().listen.to_string(), "http://127.0.0.1:9901");
    let routes = &config.proxies[0].rules.routes;
    let route = |name: &str| routes.find(name.as_bytes(), |_| true).unwrap().1;
    assert_eq!(route("buy").timeout, Some(Duration::from_secs(2)));
    assert_eq!(route("buy").dedup.as_ref().unwrap().window, crate::rules::Window::UntilSeen);
    assert_eq!(route("inventory.list").timeout, Some(Duration::from_secs(60)));
    assert!(route("inventory.list").idempotent);
}

/// A block without a `[[proxy]]` is read as part of one, which speaks JSON-RPC unless it says otherwise.
#[test]
fn every_toml_block_in_the_manual_is_valid() {
    let mut blocks = 0;
    for (path, page) in manual() {
        for block in page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            let own_protocol = block.contains("protocol");
            let protocol = if own_protocol { "" } else { "protocol = 'json-rpc'\n" };
            let forms = [
                block.to_owned(),
                format!("{block}{PROXY}"),
                format!("{PROXY}{protocol}{block}"),
                format!("{PROXY}{protocol}[[proxy.route]]\nmatch = '*'\n{block}"),
            ];
            let any_variable = |name: &str| name.starts_with("GAME_").then(|| "x".repeat(32));
            let results = forms.map(|text| Config::build(&text, &path, &any_variable).map(drop));
            assert!(results.iter().any(Result::is_ok), "{path:?}:\n{block}\n{results:#?}");
            blocks += 1;
        }
    }
    assert!(blocks > 0);
}

#[test]
fn every_key_is_in_the_manual() {
    let manual: String = manual().into_iter().map(|(_, page)| page).collect();
    let schema = Config::schema().to_value();
    let tables = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    let keys = tables.filter_map(|table| table["properties"].as_object()).flat_map(|t| t.keys());
    let mentioned =
        |key: &str| ["`", "]", ".", " ="].iter().any(|end| manual.contains(&format!("{key}{end}")));
    let missing: Vec<_> = keys.filter(|key| !mentioned(key)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn an_error_can_name_what_a_guard_expected() {
    route("error = '{\"error\":[{sequence},{resource},{current}]}'").unwrap();
}

#[test]
fn a_player_s_hash_is_the_one_that_the_manual_works_out() {
    let identity = proxy("player = { query = 'token' }").unwrap().rules.player.clone().unwrap();
    let player = identity.identify(&"/?token=s3cret-token".parse().unwrap(), &Default::default());
    assert!(include_str!("../../docs/operations.md").contains(&player.unwrap().to_string()));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(format!("{:?}", parse(&windows(EXAMPLE))), format!("{:?}", parse(EXAMPLE)));
    let faulty = format!("{PROXY}hodl = 1");
    assert_eq!(parse(&windows(&faulty)).unwrap_err(), parse(&faulty).unwrap_err());
}

#[test]
fn a_pasted_look_alike_is_named() {
    refused(proxy("hold = “5s”"), 4, "curly quotes");
    refused(proxy("hold =\u{a0}'5s'"), 4, "no-break");
    refused(proxy(r#"tls.trust = "C:\certs\ca.pem""#), 4, "'single quotes'");
    refused(proxy(r#"tls.trust = "C:\Users\ca.pem""#), 4, "'single quotes'");
}

#[test]
fn a_key_in_the_wrong_place_is_told_its_own() {
    refused(route("player = { query = 'a' }"), 7, "right under [[proxy]]");
    refused(route("hold = '5s'"), 7, "right under [[proxy]]");
    refused(proxy("rate = '5/s'"), 4, "under a [[proxy.route]]");
    refused(proxy("state = 'memory'"), 4, "at the top of the file");
    refused(proxy("message = '1MiB'"), 4, "`limits");
    refused(proxy("[[route]]"), 4, "[[proxy.route]]");
    refused(proxy("listen = 'ws://a'"), 4, "`listen` is set twice");
}

#[test]
fn a_token_key_of_the_wrong_kind_is_refused() {
    let private = rcgen::KeyPair::generate().unwrap().serialize_pem();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, private).unwrap();
    let jwt = |keys: &str| proxy(&format!("player = {{ query = 'a', jwt = {{ {keys} }} }}"));
    refused(jwt(&format!("key = '{}'", file.path().display())), 4, "holds a private key");
    refused(jwt("secret = '-----BEGIN PUBLIC KEY-----'"), 4, "name that in `key`");
}

#[test]
fn a_token_names_the_same_player_however_the_list_of_issuers_changes() {
    let (old, new) = ("a".repeat(32), "b".repeat(32));
    let entry = |query, secret: &str, name| {
        format!("{{ query = '{query}', jwt = {{ secret = '{secret}' {name} }} }}")
    };
    let player = |entries: &[&String], query, secret: &str| {
        let entries: Vec<_> = entries.iter().map(|entry| entry.as_str()).collect();
        let proxy = proxy(&format!("player = [{}]", entries.join(","))).unwrap();
        let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
        let claims = serde_json::json!({ "sub": "7" });
        let token = jsonwebtoken::encode(&Default::default(), &claims, &key).unwrap();
        let target = format!("/?{query}={token}").parse().unwrap();
        proxy.rules.player.as_ref().unwrap().identify(&target, &Default::default()).unwrap()
    };
    let (own, guest) = (&entry("own", &old, ""), &entry("guest", &new, ", name = 'guest'"));
    let of_release_0_1 = crate::message::Digest::of(["subject", "7"]);
    for list in [&[own][..], &[own, guest], &[guest, own], &[&entry("also", &old, ""), own]] {
        assert_eq!(player(list, "own", &old), of_release_0_1);
    }
    let visitor = player(&[own, guest], "guest", &new);
    assert_ne!(visitor, of_release_0_1);
    assert_eq!(player(&[guest], "guest", &new), visitor);
    assert_eq!(player(&[&entry("guest", &old, ", name = 'guest'")], "guest", &old), visitor);
    refused(proxy(&format!("player = [{own}, {}]", entry("guest", &new, ""))), 4, "a `name`");
}

#[test]
fn case_and_spacing_of_values_do_not_matter() {
    let text = |[state, listen, protocol, timeout, size, rate, by]: [&str; 7]| {
        format!(
            "state = '{state}'\n[[proxy]]\nlisten = '{listen}'\nupstream = 'ws://game'\n\
             protocol = '{protocol}'\ntimeout = '{timeout}'\nlimits.message = '{size}'\n\
             [[proxy.route]]\nmatch = 'a'\nrate = '{rate}'\ndedup.by = '{by}'"
        )
    };
    let clean = text(["memory", "ws://host:1", "json-rpc", "1500ms", "2MiB", "5/s", "id"]);
    let typed = text(["Memory", " WS://Host:1/", "JSON-RPC ", "1.5 S", "2 mib", "5 / Sec", " ID"]);
    assert_eq!(format!("{:?}", parse(&typed).unwrap()), format!("{:?}", parse(&clean).unwrap()));
}

#[test]
fn a_misspelt_name_gets_the_nearest() {
    let error = proxy("timout = '1s'").unwrap_err();
    assert_eq!(error, "t.toml:4:1: unknown key `timout`; did you mean `timeout`?");
    refused(proxy("Hold = '1s'"), 4, "did you mean `hold`?");
    refused(proxy("limits = { mesage = 1 }"), 4, "did you mean `message`?");
    refused(proxy("protocol = 'jsonrpc'"), 4, "did you mean `json-rpc`?");
    refused(proxy("[[proxy.routes]]"), 4, "did you mean `route`?");
    refused(route("dedup = { by = 'contents' }"), 7, "did you mean `content`?");
    refused(route("dedup = { by = 'body' }"), 7, "one of `id`, `content`, `field`");
    refused(between("['ws://a:1', 'htp://a:2']", "'ws://b'"), 2, "did you mean `http`?");
    refused(parse("[proxy]\nlisten = 'ws://a'"), 1, "double brackets");
    refused(parse("\n[[proxy]]\nlisten = 'ws://a'"), 2, "needs the key `upstream`");
}

#[test]
fn an_ambiguous_or_impossible_quantity_is_named() {
    refused(proxy("timeout = 30"), 4, "write \"30s\" or \"30ms\"");
    refused(proxy("hold = '5M'"), 4, "minutes or months");
    refused(proxy("hold = '900000years'"), 4, "longer than a year");
    refused(proxy("timeout = '0s'"), 4, "\"never\" turns it off");
    refused(proxy("limits.message = '4M'"), 4, "write \"4MB\" or \"4MiB\"");
    refused(proxy("limits.sessions = -1"), 4, "whole number");
    refused(parse(&format!("state = 'redis:6379'\n{PROXY}")), 1, "start it with redis://");
    refused(route("rate = 5"), 7, "not a rate");
    refused(route("rate = '0.5/s'"), 7, "\"1/10s\"");
    refused(route("rate = '5/0s'"), 7, "above zero");
}

#[test]
fn a_contradiction_is_named() {
    refused(proxy("[[proxy.route]]\nmatch = 'a'\ndedup.by = 'id'"), 6, "needs a `protocol`");
    refused(between("'wss://a:1'", "'ws://b'"), 2, "needs a certificate: set tls");
    refused(between("'link://a:1'", "'ws://b'"), 2, "needs a certificate: set link");
    refused(between("'tcp://a:1'", "'ws://b'"), 2, "does not convert");
    refused(between("['ws://a:1', 'http://a:1']", "'ws://b'"), 2, "two listeners ask for a:1");
    refused(between("'ws://0.0.0.0:1'", "'ws://localhost:1'"), 3, "own listener");
    refused(proxy("tls = { cert = 'a', key = 'b' }"), 4, "no address here is wss://");
    refused(proxy("tls = { cert = 'a' }"), 4, "go together");
    refused(proxy("player = { query = 'a', cookie = 'b' }"), 4, "exactly one");
    refused(route("dedup = { by = 'field' }"), 7, "go together");
    refused(route("[[proxy.route]]\nmatch = ' '"), 8, "`match` is empty");
    refused(route("release = { '/error/code' = 1 }"), 7, "needs `dedup`");
    refused(route("[[proxy.route]]\nmatch = 'buy.gem'"), 8, "`buy*` comes before it");
}

#[test]
fn addresses_are_read_strictly() {
    let read = |text: &str| text.parse::<Endpoint>().map(|endpoint| endpoint.to_string());
    assert_eq!(read("wss://game.example").unwrap(), "wss://game.example:443");
    assert_eq!(read("tcp://[::1]:0").unwrap(), "tcp://[::1]:0");
    for text in [
        "a:1",
        "tcp://a",
        "ws://:1",
        "ws://*:1",
        "ws://a:70000",
        "ws://a:x",
        "ws://::1:7",
        "ws://a/b",
    ] {
        assert!(read(text).is_err(), "{text}");
    }
}

#[test]
fn strings_take_values_from_the_environment() {
    let config = between("['ws://${HOST:-here}:${PORT}']", "'ws://b'").unwrap();
    assert_eq!(config.proxies[0].listen[0].to_string(), "ws://here:7001");
    assert_eq!(proxy("limits.sessions = '${PORT}'").unwrap().limits.sessions, 7001);
    let literal = parse(&format!("state = '$${{PORT}}'\n{PROXY}")).unwrap();
    assert_eq!(literal.state, State::Folder("etc/${PORT}".into()));
    refused(proxy("hold = '${HOLD}'"), 4, "`HOLD` is not set");
    refused(proxy("[admin]\nlisten = 'a:1'\ntoken = '$GAME_ADMIN_TOKEN'"), 6, "with braces");
}

#[test]
fn secrets_are_shown_nowhere() {
    let admin = "admin = { listen = 'a:1', token = 'hunter2-hunter2-hunter2' }";
    let config = parse(&format!("state = 'redis://:hunter2@a'\n{admin}\n{PROXY}")).unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
    assert!(!between("'ws://a'", "'ws://u:hunter2@b'").unwrap_err().contains("hunter2"));
}

#[test]
fn a_bad_description_is_refused_at_its_line() {
    const REQUEST: &str = "messages = [{ kind = 'request' }]";
    for (description, line, cause) in [
        ("body = 'json'\nheadr = ''".into(), 6, "did you mean `header`?"),
        ("body = 'json'\nheader = 'id:u17'".into(), 6, "`id:u17` has an unknown type"),
        ("body = 'json'\npreset = 'socketio'".into(), 6, "did you mean `socket.io`?"),
        ("body = 'json'\nheader = 'a:varint length:u8'".into(), 6, "must have a fixed size"),
        (format!("header = 'id:u8'\nroute = 'cmd'\n{REQUEST}"), 6, "no field `cmd`"),
        (format!("body = 'json'\n{REQUEST}"), 6, "give an `id`"),
        (format!("id = '/id'\n{REQUEST}"), 5, "whose `body` is json"),
        (format!("header = 'id:u8'\n{REQUEST}"), 4, "has no `reply`"),
        ("preset = 'json-rpc'\nerror = '{\"a\":{reson}}'".into(), 6, "`{reson}` is not"),
        ("preset = 'json-rpc'\nerror = '{\"a\"'".into(), 6, "not JSON"),
        ("preset = 'pomelo'\nerror = { flag = 300 }".into(), 6, "does not fit"),
        ("preset = 'json-rpc'\nmessages = [\n{ kind = 'push' },\n{ kind = 'push', when = { a = 1 } }]".into(), 8, "no field `a`"),
        ("preset = 'json-rpc'\n[[proxy.protocol.messages]]\nkind = 'push'\nevery = '1s'".into(), 8, "only a heartbeat"),
    ] {
        let description: String = description;
        refused(proxy(&format!("[proxy.protocol]\n{description}")), line, cause);
    }
}

#[test]
fn a_protocol_is_refused_where_it_could_not_work() {
    refused(proxy("protocol = 'socket.io'"), 4, "`error` template");
    assert!(proxy("protocol = 'socket.io'\nerror = '[\"{reason}\"]'").is_ok());
    refused(proxy("protocol = 'socket.io'\nerror = '{}'"), 5, "square brackets");
    let tcp =
        "[[proxy]]\nlisten = 'tcp://[::]:1'\nupstream = 'tcp://[::1]:2'\nprotocol = 'json-rpc'";
    refused(parse(tcp), 4, "raw TCP needs");
}

#[test]
fn replays_are_refused_where_they_are_not_safe() {
    let with = |protocol: &str, feature: &str| {
        let error = if protocol.contains("socket.io") { "error = '[]'" } else { "" };
        proxy(&format!(
            "{feature} = true\nprotocol = {protocol}\nplayer = {{ query = 't' }}\n{error}"
        ))
    };
    let unsafe_presets = [
        ("opaque", "no message is read"),
        ("signalr", "SignalR"),
        ("phoenix", "Phoenix"),
        ("colyseus", "Colyseus"),
    ];
    for (preset, why) in unsafe_presets {
        for (feature, key) in [("solo_hold", "hold"), ("reconnect", "reconnect")] {
            refused(with(&format!("'{preset}'"), feature), 4, why);
            with(&format!("{{ preset = '{preset}', {key} = true }}"), feature).unwrap();
        }
    }
    for preset in ["'socket.io'", "'pomelo'", "'nakama'"] {
        with(preset, "solo_hold").unwrap();
        refused(with(preset, "reconnect"), 4, "needs routes with `on_restart`");
    }
    refused(with("{ preset = 'json-rpc', hold = false }", "solo_hold"), 4, "not safe");
    refused(
        with("{ preset = 'json-rpc', reconnect = { refuse = 'rooms' } }", "reconnect"),
        4,
        "rooms",
    );
    refused(route("on_restart = 'replay'"), 7, "needs `reconnect = true`");
    refused(route("on_return = 'forward'"), 7, "needs `login = true`");
}

#[test]
fn a_secret_in_the_wrong_place_is_not_repeated() {
    for line in [
        "reports = 'https://hooks.example/s3cret'",
        "reports.payloads = 'https://hooks.example/?token=s3cret'",
        "admin = 's3cret'",
        "admin.listen = 's3cret@host/x'",
        "memory = 'redis://:s3cret@host'",
        "state = 'redis:/:s3cret@host'",
    ] {
        let text = format!("{line}\n[[proxy]]\nlisten = 'ws://[::]:1'\nupstream = 'ws://game:2'");
        let error = Config::parse(&text, "file").unwrap_err().to_string();
        assert!(error.starts_with("file:1:") && !error.contains("s3cret"), "{error}");
    }
}

#[test]
fn records_in_memory_fit_within_the_budget() {
    let sizes = |lines: &str| {
        let proxy = "[[proxy]]\nlisten = 'ws://[::]:1'\nupstream = 'ws://game:2'";
        let config = Config::parse(&format!("state = 'memory'\n{lines}\n{proxy}"), "file");
        config.map(|config| (config.state_limit >> 20, config.memory >> 20))
    };
    assert_eq!(sizes(""), Ok((256, 1024)));
    assert_eq!(sizes("memory = '64MiB'"), Ok((16, 64)));
    assert_eq!(sizes("state_limit = '2GiB'"), Ok((2048, 4096)));
    assert!(sizes("memory = '1GiB'\nstate_limit = '1GiB'").is_err());
}

#[test]
fn an_account_has_one_place_and_the_history_leaves_room_for_records() {
    refused(proxy("account = { header = 'X-Account', claim = 'sub' }"), 4, "exactly one");
    refused(proxy("account = { header = 'X Account' }"), 4, "not a header name");
    refused(proxy("account = { field = 'account' }"), 4, "pointer");
    refused(parse(&format!("history.size = '3GiB'\n{PROXY}")), 1, "half of `state_limit`");
    assert_eq!(parse(PROXY).unwrap().history.size, 1 << 30);
}
