//! The demo is the README's first command, so it must reach its end and show what it claims.

use std::process::Command;

#[test]
fn the_demo_ejects_the_dead_backend_and_finishes() {
    let output = Command::new(env!("CARGO_BIN_EXE_demo")).output().unwrap();
    let [shown, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{shown}{errors}");
    let ejected = shown.lines().filter(|line| line.ends_with("ejected"));
    assert_eq!(Vec::from_iter(ejected.map(|line| line.split_whitespace().nth(2))), [Some("a2")], "{shown}");
    assert!(shown.contains("the client's own address"), "{shown}");
}
