use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use shunt_services::{Error, Options, Source, Watcher};
use tempfile::TempDir;

use crate::{assert_quiet, changes, outcome, service};

fn text(services: &[(&str, u16)]) -> String {
    services.iter().map(|&(name, port)| format!("{}\n---\n", service(name, port))).collect()
}

async fn start(path: &Path) -> Result<Watcher, Error> {
    Watcher::start(Source::Manifests(path.to_owned()), Options::new("here")).await
}

#[tokio::test]
async fn a_file_is_followed_through_writes_renames_and_deletion() {
    let folder = TempDir::new().unwrap();
    let (file, next) = (folder.path().join("any-name"), folder.path().join("next"));
    fs::write(&file, text(&[("a", 80), ("b", 80)])).unwrap();
    let mut watcher = start(&file).await.unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:80", "b:80"]);

    fs::write(&file, text(&[("a", 81), ("b", 80)])).unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:81"]);
    fs::write(&next, text(&[("a", 81)])).unwrap();
    fs::rename(&next, &file).unwrap();
    assert_eq!(changes(&mut watcher).await, ["b:gone"]);
    fs::remove_file(&file).unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:gone"]);
    fs::write(&file, text(&[("c", 80)])).unwrap();
    assert_eq!(changes(&mut watcher).await, ["c:80"]);
}

#[tokio::test]
async fn a_broken_or_briefly_empty_file_keeps_its_state_and_stops_no_other() {
    let folder = TempDir::new().unwrap();
    let (first, second) = (folder.path().join("first.yaml"), folder.path().join("more/second.JSON"));
    fs::create_dir(folder.path().join("more")).unwrap();
    fs::write(&first, text(&[("a", 80)])).unwrap();
    fs::write(&second, text(&[("b", 80)])).unwrap();
    for ignored in ["README.md", ".first.yaml", "first.yaml~"] {
        fs::write(folder.path().join(ignored), "{ not a manifest").unwrap();
    }
    let mut watcher = start(folder.path()).await.unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:80", "b:80"]);

    fs::write(&first, "").unwrap();
    assert_quiet(&mut watcher, Duration::from_millis(400)).await;
    fs::write(&first, &text(&[("a", 81)])[..40]).unwrap();
    fs::write(&second, text(&[("b", 81)])).unwrap();
    assert_eq!(changes(&mut watcher).await, ["b:81"]);
    assert_quiet(&mut watcher, Duration::from_millis(2500)).await;
    fs::write(&first, text(&[("a", 81)])).unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:81"]);
}

#[tokio::test]
async fn a_config_map_swap_that_moves_a_service_between_files_never_drops_it() {
    let folder = TempDir::new().unwrap();
    let at = |name: &str| folder.path().join(name);
    let swap = |version: &str, one: String, two: String| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("one.yaml"), one).unwrap();
        fs::write(at(version).join("two.yaml"), two).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    swap("..1", text(&[("a", 80), ("b", 80)]), text(&[("c", 80)]));
    for name in ["one.yaml", "two.yaml"] {
        symlink(format!("..data/{name}"), at(name)).unwrap();
    }
    let mut watcher = start(folder.path()).await.unwrap();
    assert_eq!(changes(&mut watcher).await, ["a:80", "b:80", "c:80"]);

    swap("..2", text(&[("a", 81)]), text(&[("b", 80), ("c", 80)]));
    assert_eq!(changes(&mut watcher).await, ["a:81"]);
}

#[tokio::test]
async fn encodings_that_windows_saves() {
    let manifest = format!("# caf\u{e9}\r\n{}", text(&[("a", 80)]));
    let units = || "\u{feff}".encode_utf16().chain(manifest.encode_utf16());
    let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
    let big = units().flat_map(u16::to_be_bytes).collect();
    let latin = manifest.chars().map(|letter| letter as u8).collect();
    for bytes in [format!("\u{feff}{manifest}").into_bytes(), little, big, latin] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        assert_eq!(changes(&mut start(file.path()).await.unwrap()).await, ["a:80"]);
    }
}

#[tokio::test]
async fn utf_16_without_its_mark_is_an_error_and_never_an_empty_file() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, Vec::from_iter("# web\nkind: Service\n".encode_utf16().flat_map(unit))).unwrap();
        let error = outcome(&mut start(file.path()).await.unwrap()).await.unwrap_err();
        assert!(matches!(error, Error::Manifest { line: 1, .. }), "{error}");
    }
}

#[tokio::test]
async fn a_file_over_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 << 30).unwrap();
    let error = outcome(&mut start(file.path()).await.unwrap()).await.unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot read {}: ", file.path().display())), "{error}");
    assert!(error.contains("larger than the limit of 512 MiB"), "{error}");
}

#[tokio::test]
async fn a_start_with_no_good_state_fails() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("web.yaml");
    assert!(matches!(start(&file).await, Err(Error::Read { path, .. }) if path == file));

    fs::write(&file, "kind: Service\nmetadata: [\n").unwrap();
    let error = outcome(&mut start(folder.path()).await.unwrap()).await.unwrap_err();
    assert!(matches!(&error, Error::Manifest { path, line: 2, .. } if *path == file), "{error}");
}

#[tokio::test]
async fn a_watcher_can_move_to_another_task() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text(&[("a", 80)])).unwrap();
    let task = tokio::spawn(async move { changes(&mut start(file.path()).await.unwrap()).await });
    assert_eq!(task.await.unwrap(), ["a:80"]);
}
