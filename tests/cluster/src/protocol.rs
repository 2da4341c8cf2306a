//! What a test asks of the workload in a pod or on a node. Each message is one line of JSON.

use std::io::{self, BufRead, Write};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const CONTROL_PORT: u16 = 8081;
/// A backend answers here too. No node port leads to it.
pub const INNER_PORT: u16 = 8082;

/// Each `to` is `HOST:PORT`, where the host may be a name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Opens a TCP connection, which lasts as long as the session. The answer is the backend's greeting.
    Connect { to: String },
    /// Sends bytes over that connection, and checks that they come back.
    Echo { size: usize },
    /// Sends one datagram from a new socket. The answer is the backend's greeting.
    Datagram { to: String, connected: bool },
    /// Gets a URL of the API server, with the pod's ServiceAccount. The answer is the body.
    Api { url: String },
    /// Runs shell commands, which must all succeed. The answer is what they print.
    Run { script: String },
}

pub type Response = Result<String, String>;

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
