//! An HTTP server on loopback that hands each request to the test to answer.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::PATIENCE;

pub struct Mock {
    listener: TcpListener,
    /// Requests that no test step has asked for yet.
    waiting: Vec<Request>,
}

pub struct Request {
    /// The request line and headers.
    pub head: String,
    pub body: Vec<u8>,
    stream: TcpStream,
}

impl Mock {
    pub async fn start() -> Self {
        Self { listener: TcpListener::bind("127.0.0.1:0").await.unwrap(), waiting: Vec::new() }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.listener.local_addr().unwrap())
    }

    /// The next request whose head contains `part`.
    pub async fn request(&mut self, part: &str) -> Request {
        loop {
            if let Some(index) = self.waiting.iter().position(|request| request.head.contains(part)) {
                return self.waiting.remove(index);
            }
            let accepted = timeout(PATIENCE, self.listener.accept()).await;
            let heads: Vec<_> = self.waiting.iter().map(|request| &request.head).collect();
            let (stream, _) = accepted.unwrap_or_else(|_| panic!("no request for {part}, only {heads:#?}")).unwrap();
            self.waiting.extend(Request::read(stream).await);
        }
    }

    /// Acts as a SOCKS5 proxy for the next connection, which must ask for this host, and returns the request in it.
    pub async fn socks_request(&mut self, host: &str, port: u16) -> Request {
        let (mut stream, _) = timeout(PATIENCE, self.listener.accept()).await.unwrap().unwrap();
        let connect = [&[5, 1, 0, 3, host.len() as u8], host.as_bytes(), &port.to_be_bytes()].concat();
        for (expected, answer) in [(&[5, 1, 0][..], &[5, 0][..]), (&connect, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
            let mut asked = vec![0; expected.len()];
            stream.read_exact(&mut asked).await.unwrap();
            assert_eq!(asked, expected);
            stream.write_all(answer).await.unwrap();
        }
        Request::read(stream).await.unwrap()
    }
}

impl Request {
    async fn read(stream: TcpStream) -> Option<Self> {
        stream.set_nodelay(true).unwrap();
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            reader.read_line(&mut head).await.ok().filter(|&length| length > 0)?;
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).await.ok()?;
        Some(Self { head, body, stream: reader.into_inner() })
    }

    /// Grants a CONNECT, and returns the request that comes through.
    pub async fn tunnel(self) -> Self {
        Self::read(self.begin(200).await.stream).await.unwrap()
    }

    /// Sends the status line. The body lasts until the request is dropped.
    pub async fn begin(mut self, code: u16) -> Self {
        self.write(&format!("HTTP/1.1 {code} Scripted\r\nconnection: close\r\n\r\n")).await;
        self
    }

    pub async fn write(&mut self, text: &str) {
        self.stream.write_all(text.as_bytes()).await.unwrap();
    }

    /// Writes a byte at a time, and lets the client read each.
    pub async fn trickle(&mut self, text: &str) {
        for byte in text.bytes() {
            self.stream.write_all(&[byte]).await.unwrap();
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
        }
    }

    pub async fn list(self, version: u32, items: &[Value]) {
        self.begin(200).await.write(&list(version, items)).await;
    }

    pub async fn fail(self, code: u16, message: &str) {
        self.begin(code).await.write(&status(code, message).to_string()).await;
    }

    pub async fn fail_for(mut self, code: u16, seconds: u64) {
        self.write(&format!("HTTP/1.1 {code} Scripted\r\nretry-after: {seconds}\r\nconnection: close\r\n\r\nbusy"))
            .await;
    }

    pub async fn event(&mut self, change: &str, object: Value) {
        self.write(&format!("{}\n", json!({"type": change, "object": object}))).await;
    }

    pub async fn closed(mut self) {
        assert_eq!(timeout(PATIENCE, self.stream.read(&mut [0])).await.unwrap().unwrap(), 0);
    }
}

/// With the fields in the API server's order.
pub fn list(version: u32, items: &[Value]) -> String {
    format!(r#"{{"kind":"List","metadata":{{"resourceVersion":"{version}"}},"items":{:#}}}"#, json!(items))
}

pub fn status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "metadata": {}, "status": "Failure", "message": message, "code": code})
}
