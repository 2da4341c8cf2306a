//! Carries out a test's requests, with ordinary sockets and the C library's resolver.

use std::{
    fs,
    io::{self, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket},
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use shunt_cluster::protocol::{self, CONTROL_PORT, Request, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::backend::GREETING;

/// How long an answer that should come may take.
const ANSWER: Duration = Duration::from_secs(20);

pub fn listen() -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, CONTROL_PORT))
}

pub fn obey(control: TcpListener) -> Result<()> {
    loop {
        let (test, _) = control.accept()?;
        thread::spawn(move || session(&test));
    }
}

fn session(test: &TcpStream) -> io::Result<()> {
    let (mut requests, mut held) = (BufReader::new(test), None);
    loop {
        let answer = match protocol::receive(&mut requests)? {
            Request::Connect { to } => connect(&to).and_then(|stream| greeting(held.insert(stream))),
            Request::Echo { size } => held.as_ref().context("not connected").and_then(|stream| echo(stream, size)),
            Request::Datagram { to, connected } => datagram(&to, connected),
            Request::Api { url } => api(&url),
            Request::Run { script } => run(&script),
        };
        let response: Response = answer.map_err(|error| format!("{error:#}"));
        protocol::send(test, &response)?;
    }
}

fn resolve(to: &str) -> Result<SocketAddr> {
    to.to_socket_addrs()?.next().context("the name has no address")
}

fn connect(to: &str) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&resolve(to)?, ANSWER)?;
    stream.set_read_timeout(Some(ANSWER))?;
    stream.set_write_timeout(Some(ANSWER))?;
    Ok(stream)
}

fn greeting(stream: &mut TcpStream) -> Result<String> {
    let mut greeting = vec![0; GREETING];
    stream.read_exact(&mut greeting).context("no greeting")?;
    Ok(String::from_utf8(greeting)?)
}

fn echo(mut stream: &TcpStream, size: usize) -> Result<String> {
    let sent: Vec<_> = (0..=250).cycle().take(size.min(16 << 10)).collect();
    let mut back = sent.clone();
    for _ in 0..size.div_ceil(sent.len()) {
        stream.write_all(&sent)?;
        stream.read_exact(&mut back)?;
        ensure!(back == sent, "damaged data");
    }
    Ok(String::new())
}

fn datagram(to: &str, connected: bool) -> Result<String> {
    let (to, socket, mut bytes) = (resolve(to)?, UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, vec![0; GREETING]);
    socket.set_read_timeout(Some(ANSWER))?;
    if connected { socket.connect(to).and_then(|()| socket.send(&bytes)) } else { socket.send_to(&bytes, to) }?;
    let (_, sender) = socket.recv_from(&mut bytes)?;
    ensure!(sender == to, "answered by {sender}");
    Ok(String::from_utf8(bytes)?)
}

fn api(url: &str) -> Result<String> {
    let secret = |name| fs::read_to_string(format!("/var/run/secrets/kubernetes.io/serviceaccount/{name}"));
    #[allow(deprecated, reason = "the lab needs no post-quantum key exchange, and ring is quick to build")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&[Certificate::from_pem(secret("ca.crt")?.as_bytes())?]))
        .unversioned_rustls_crypto_provider(crypto);
    let client = ureq::Agent::config_builder().tls_config(tls.build()).timeout_global(Some(3 * ANSWER));
    let request = client.build().new_agent().get(url).header("Authorization", format!("Bearer {}", secret("token")?));
    Ok(request.call()?.body_mut().read_to_string()?)
}

fn run(script: &str) -> Result<String> {
    let output = Command::new("sh").args(["-ec", script]).output()?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{}: {stdout}{stderr}", output.status);
    Ok(stdout)
}
