//! The file: when it is made, who may read it, and what is refused.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use tempfile::TempDir;
use tideover::store::StoreError;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::support::{eventually, noise, soon, tideover};

const LIMIT: u64 = 1 << 20;

#[tokio::test]
async fn the_folder_is_made_when_first_needed_and_is_private() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("state");
    let store = Store::sqlite(&folder, LIMIT).unwrap();
    store.verify();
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
    store.verify();
    assert!(!store.is_ready());
    let error = store.load(claim("first").key).await.unwrap_err().to_string();
    assert!(error.contains("a file/state") && error.contains("writable folder"), "{error}");
    assert_eq!(store.claim(claim("first")).await, ClaimResult::Unavailable);
    fs::remove_file(&obstacle).unwrap();
    eventually(async || store.is_ready()).await;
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

/// Writes a file as version 0.1.0 did, with `rows` records of filler and a hundred that matter.
fn write_schema_2(folder: &Path, rows: u32) -> rusqlite::Connection {
    let file = rusqlite::Connection::open(folder.join("state.db")).unwrap();
    file.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA application_id = 0x74696465; PRAGMA user_version = 2;
         CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL,
             expires_ms INTEGER NOT NULL, value BLOB) STRICT;
         CREATE INDEX records_by_expiry ON records (expires_ms);
         CREATE TABLE prefixes (prefix INTEGER NOT NULL, id INTEGER NOT NULL,
             expires_s INTEGER NOT NULL, PRIMARY KEY (prefix, id)) STRICT, WITHOUT ROWID;
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
         INSERT INTO records SELECT i, randomblob(32), 1 << 60, iif(i % 2, x'00', NULL) FROM n;"
    ))
    .unwrap();
    for Claim { key, fingerprint, .. } in (0..100).map(claim) {
        // Version 1, replied, then the owner and serial number of the claim.
        let record = [&[1, 1], &fingerprint.0[..], &[7; 24], &sword()].concat();
        file.execute("INSERT INTO records VALUES (NULL, ?, 1 << 60, ?)", (key.0, record)).unwrap();
    }
    file
}

async fn assert_migrated(folder: &Path) {
    let store = Store::sqlite(folder, 1 << 30).unwrap();
    complete(&store, claim("new")).await;
    for claim in (0..100).map(claim) {
        assert_eq!(store.claim(claim).await, ClaimResult::Replied(sword()));
    }
}

#[tokio::test]
async fn a_file_of_schema_2_keeps_its_records_and_serves_its_old_process_until_the_next_start() {
    let folder = TempDir::new().unwrap();
    let old_process = write_schema_2(folder.path(), 10);
    assert_migrated(folder.path()).await;
    old_process.execute("INSERT INTO prefixes VALUES (1, 1, 1)", []).unwrap();
    Store::sqlite(folder.path(), LIMIT).unwrap();
    assert!(old_process.execute("DELETE FROM prefixes", []).is_err());
}

#[tokio::test]
async fn a_migration_that_is_killed_halfway_loses_nothing() {
    const FILLER: u32 = 100_000;
    // A kill that comes too late proves nothing, and is tried again.
    for _ in 0..10 {
        let folder = TempDir::new().unwrap();
        drop(write_schema_2(folder.path(), FILLER));
        let mut command = tideover(folder.path());
        command.args(["run", "--listen", "ws://127.0.0.1:0", "--upstream", "ws://127.0.0.1:9"]);
        let mut child = command.env("TIDEOVER_STATE", ".").stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(soon(log.next_line()).await.unwrap().unwrap().contains("migrating the store"));
        child.kill().await.unwrap();

        let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
        let ask = |sql| file.query_row(sql, [], |row| row.get::<_, u32>(0)).unwrap();
        if ask("PRAGMA user_version") == 2 {
            assert_migrated(folder.path()).await;
            return assert_eq!(
                ask("SELECT count(*) FROM records WHERE expires_ms = 1 << 60"),
                FILLER + 100
            );
        }
    }
    panic!("every migration ended before it could be killed");
}

#[tokio::test]
async fn a_record_takes_little_more_than_its_reply() {
    for size in [100, 700, 1400, 2100, 3000] {
        let folder = TempDir::new().unwrap();
        let store = Store::sqlite(folder.path(), 1 << 30).unwrap();
        for claim in (0..400).map(claim) {
            assert_eq!(store.claim(claim).await, ClaimResult::Won);
            store.settle(claim, Settlement::Replied(noise(size).into()));
        }
        store.flush().await;
        let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
        let used = "SELECT (page_count - freelist_count) * page_size
                    FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let each = file.query_row(used, [], |row| row.get::<_, u32>(0)).unwrap() as usize / 400;
        assert!(each < 300 + size * 115 / 100, "a reply of {size} bytes takes {each}");
        assert_eq!(store.claim(claim(7)).await, ClaimResult::Replied(noise(size).into()));
    }
}

#[tokio::test]
async fn a_value_in_parts_leaves_none_behind() {
    let folder = TempDir::new().unwrap();
    let (store, key, mut stored) =
        (Store::sqlite(folder.path(), LIMIT).unwrap(), claim(0).key, None);
    for size in [15_000, 1000, 0, 20_000, 2000] {
        let value = Some(Bytes::from(noise(size)));
        store.swap(key, stored, value.clone(), LONG).await.unwrap();
        stored = store.load(key).await.unwrap();
        assert!(stored == value, "{size}");
    }
    store.swap(key, stored.clone(), stored, Duration::ZERO).await.unwrap();
    let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    assert_eq!(file.query_row("SELECT count(*) FROM parts", [], |row| row.get(0)), Ok(0));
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
        run("PRAGMA application_id = 0x74696465; PRAGMA user_version = 4"),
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
