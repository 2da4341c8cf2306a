//! `shunt serve` as its users run it: the real binary, with no privileges.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    process::{Command, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid},
};
use shunt::api;
use tempfile::TempDir;

const NOBODY: u32 = 65534;

struct Home(TempDir);

impl Home {
    /// With a copy of the binary, since the build folder may be closed to other users.
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
        // If this process wrote the copy, another test's child could inherit it open, and exec would fail.
        let copied = Command::new("install").arg(env!("CARGO_BIN_EXE_shunt")).arg(folder.path()).status().unwrap();
        assert!(copied.success());
        Self(folder)
    }

    fn write(&self, manifests: &str) {
        let path = self.0.path().join("web.yaml");
        fs::write(&path, manifests).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
    }

    fn serve(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(self.0.path().join("shunt"));
        command.args(["serve", "--manifests", "web.yaml"]).args(flags).current_dir(self.0.path());
        if Uid::effective().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.stdin(Stdio::null());
        command
    }

    fn failure(&self, flags: &[&str]) -> String {
        let output = self.serve(flags).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }
}

/// Ends the server if a test fails.
struct Running(std::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn web(port: u16) -> String {
    format!("kind: Service\nmetadata: {{name: web}}\nspec: {{clusterIP: 10.96.0.1, ports: [{{port: {port}}}]}}\n")
}

async fn wait_for_port(socket: &std::path::Path, port: u16) {
    let mut seen = None;
    for _ in 0..600 {
        let snapshot = api::fetch(socket, None).await;
        if snapshot.as_ref().is_ok_and(|view| view.services[0].ports[0].frontends[0].address.port() == port) {
            return;
        }
        seen = Some(snapshot);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("port {port} never came: {seen:?}");
}

#[tokio::test]
async fn it_serves_and_follows_manifests_without_root() {
    let home = Home::new();
    home.write(&web(80));
    let mut server = Running(home.serve(&["--run-dir", "run"]).spawn().unwrap());
    let socket = home.0.path().join("run/default/api.sock");
    wait_for_port(&socket, 80).await;
    let metadata = fs::metadata(&socket).unwrap();
    assert_ne!(metadata.uid(), 0);
    assert_eq!(metadata.mode() & 0o777, 0o600);

    assert!(home.failure(&["--run-dir", "run"]).contains("another process serves it"));
    home.write(&web(81));
    wait_for_port(&socket, 81).await;

    kill(Pid::from_raw(server.0.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(server.0.wait().unwrap().success());
    assert!(!socket.exists());
}

#[test]
fn it_says_why_it_cannot_start() {
    let home = Home::new();
    assert!(home.failure(&["--socket", "api.sock"]).contains("cannot read web.yaml"));

    home.write(&web(80).replace("80", "eighty"));
    assert!(home.failure(&["--socket", "api.sock"]).contains("web.yaml:3: "));

    home.write(&web(80));
    let closed = home.0.path().join("closed");
    fs::create_dir(&closed).unwrap();
    fs::set_permissions(&closed, Permissions::from_mode(0o555)).unwrap();
    assert!(home.failure(&["--run-dir", "closed"]).contains("choose another place with --socket"));
}
