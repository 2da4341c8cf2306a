//! Plain HTTP from a host, for health ports and metrics.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    net::SocketAddr,
    time::Duration,
};

use serde_json::Value;
use socket2::Type;

use crate::Host;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("not JSON ({error}): {}", self.body))
    }
}

impl Host {
    pub fn get(&self, server: impl Into<SocketAddr>, path: &str) -> io::Result<Response> {
        let server = server.into();
        let mut socket = self.dial(server).socket(Type::STREAM)?;
        socket.connect_timeout(&server.into(), Duration::from_secs(3))?;
        // With HTTP/1.0 the body is never chunked, and ends with the connection.
        socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
        let mut text = String::new();
        socket.read_to_string(&mut text)?;

        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(length)) = head.parse(text.as_bytes()) else {
            return Err(io::Error::other(format!("not HTTP: {text:?}")));
        };
        let headers = head.headers.iter().map(|h| (h.name.to_lowercase(), String::from_utf8_lossy(h.value).into()));
        Ok(Response { status: head.code.unwrap_or_default(), headers: headers.collect(), body: text[length..].into() })
    }

    /// The status of a GET, if the server answers.
    pub fn http_status(&self, server: impl Into<SocketAddr>, path: &str) -> Option<u16> {
        self.get(server, path).ok().map(|response| response.status)
    }
}
