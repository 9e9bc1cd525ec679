//! The file: when it is made, who may read it, and what is refused.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use tempfile::TempDir;
use tideover::store::StoreError;

use super::*;
use crate::support::eventually;

const LIMIT: u64 = 1 << 20;

#[tokio::test]
async fn the_folder_is_made_when_first_needed_and_is_private() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("state");
    let store = Store::sqlite(&folder, LIMIT).unwrap();
    assert!(store.is_ready() && !folder.exists());
    complete(&store, claim("first")).await;
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    for path in files.chain([folder.clone()]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
async fn a_folder_that_cannot_be_made_is_named_and_tried_again() {
    let parent = TempDir::new().unwrap();
    let obstacle = parent.path().join("a file");
    fs::write(&obstacle, "").unwrap();
    let store = Store::sqlite(&obstacle.join("state"), LIMIT).unwrap();
    let error = store.load(claim("first").key).await.unwrap_err().to_string();
    assert!(error.contains("a file/state") && error.contains("writable folder"), "{error}");
    assert_eq!(store.claim(claim("first")).await, ClaimResult::Unavailable);
    fs::remove_file(&obstacle).unwrap();
    eventually(async || store.claim(claim("first")).await == ClaimResult::Won).await;
}

#[tokio::test]
async fn a_full_file_is_bounded_and_still_replays_after_a_restart() {
    let folder = TempDir::new().unwrap();
    let store = Store::sqlite(folder.path(), LIMIT).unwrap();
    complete(&store, claim("early")).await;
    fill(&store, LONG).await;
    let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    let pages: u32 = file.query_row("PRAGMA page_count", [], |row| row.get(0)).unwrap();
    assert!(u64::from(pages) * 4096 <= LIMIT);

    let restarted = Store::sqlite(folder.path(), LIMIT / 2).unwrap();
    assert_eq!(restarted.claim(claim("early")).await, ClaimResult::Replied(sword()));
    assert_eq!(restarted.claim(claim("late")).await, ClaimResult::Unavailable);
}

#[tokio::test]
async fn a_file_of_the_first_schema_keeps_its_records() {
    let folder = TempDir::new().unwrap();
    let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    file.execute_batch(
        "PRAGMA application_id = 0x74696465; PRAGMA user_version = 1;
         CREATE TABLE records (id INTEGER PRIMARY KEY, prefix, key, expires_ms, value);
         CREATE INDEX records_by_prefix ON records (prefix);
         CREATE INDEX records_by_expiry ON records (expires_ms);",
    )
    .unwrap();
    // Far enough apart that the older ones are found through the filed index alone.
    let rows = || (1..=20).map(|number| (number * 100_000, claim(number).key));
    for (id, key) in rows() {
        let prefix = i32::from_be_bytes(*key.0.first_chunk().unwrap());
        let row = (id, prefix, key.0, i64::MAX, &*sword());
        file.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row).unwrap();
    }
    drop(file);
    let store = Store::sqlite(folder.path(), LIMIT).unwrap();
    complete(&store, claim("new")).await;
    for (_, key) in rows() {
        assert_eq!(store.load(key).await, Ok(Some(sword())));
    }
}

#[test]
fn a_file_that_cannot_be_opened_just_now_does_not_stop_the_start() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("state.db")).unwrap();
    assert!(Store::sqlite(folder.path(), LIMIT).is_ok());
}

#[tokio::test]
async fn a_reader_that_stays_cannot_make_the_log_fill_the_disk() {
    let folder = TempDir::new().unwrap();
    let store = Store::sqlite(folder.path(), 16 * LIMIT).unwrap();
    complete(&store, claim("early")).await;
    let backup = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    backup.execute_batch("BEGIN; SELECT count(*) FROM records").unwrap();
    let is_full = async || {
        // It expires at once, so only the log grows.
        let (key, value) = (claim("churn").key, Some(vec![7; 1 << 20].into()));
        store.swap(key, None, value, Duration::ZERO).await == Err(StoreError::Full)
    };
    eventually(is_full).await;
    assert_eq!(store.claim(claim("early")).await, ClaimResult::Replied(sword()));
    drop(backup);
    eventually(async || store.claim(claim("late")).await == ClaimResult::Won).await;
}

#[test]
fn files_that_are_not_ours_to_write_are_refused_untouched() {
    let run = |sql| {
        move |path: &Path| rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap()
    };
    assert_refused(
        "newer tideover",
        run("PRAGMA application_id = 0x74696465; PRAGMA user_version = 3"),
    );
    assert_refused("another program", run("CREATE TABLE scores (points)"));
    assert_refused("damaged", |path| fs::write(path, crate::support::noise(20_000)).unwrap());
    assert_refused("damaged", |path| {
        run("CREATE TABLE filler AS SELECT zeroblob(50000)")(path);
        fs::File::options().write(true).open(path).unwrap().set_len(8192).unwrap();
    });
}

fn assert_refused(cause: &str, make: impl Fn(&Path)) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("state.db");
    make(&path);
    let before = fs::read(&path).unwrap();
    let error = Store::sqlite(folder.path(), LIMIT).err().expect(cause).to_string();
    assert!(error.contains(cause) && error.contains("state.db"), "{error}");
    assert!(fs::read(&path).unwrap() == before, "the file changed");
}
