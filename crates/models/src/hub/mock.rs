//! A hub on loopback that answers as the real one does, with its storage on a second port.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sha2::{Digest, Sha256};

pub const REPOSITORY: &str = "owner/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub to_storage: bool,
    pub method: String,
    pub path: String,
    pub offset: Option<usize>,
    pub authorization: Option<String>,
}

/// What goes wrong with one download from storage.
#[derive(Clone, Copy)]
pub enum Fault {
    CutAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    FlipByte,
    Unavailable,
    Forbidden,
}

/// What the hub does, once, in place of its usual answer.
pub enum Mishap {
    /// A status and any headers.
    Answer(&'static str),
    Silence,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    pub faults: VecDeque<Fault>,
    /// Each is for the next request for its file.
    pub mishaps: Vec<(&'static str, Mishap)>,
    pub gated: bool,
    /// Given in place of every file's own.
    pub etag: Option<String>,
    storage: String,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn etag(name: &str, content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))[..if name.ends_with(".safetensors") { 64 } else { 40 }].into()
}

impl Hub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listen = |to_storage| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let state = state.clone();
            let address = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    std::thread::spawn(move || serve(stream, to_storage, &state));
                }
            });
            address
        };
        state.lock().unwrap().storage = listen(true);
        Self { endpoint: listen(false), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: TcpStream, to_storage: bool, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)).map(String::from);
    let words: Vec<_> = lines[0].split(' ').collect();
    let request = Request {
        to_storage,
        method: words[0].into(),
        path: words[1].into(),
        offset: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        authorization: header("authorization: "),
    };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let fault = if to_storage { state.faults.pop_front() } else { None };
    let due = state.mishaps.iter().position(|(file, _)| request.path.ends_with(&format!("/{file}")));
    let (head, mut body) = match due.map(|index| state.mishaps.remove(index).1) {
        Some(Mishap::Answer(head)) => (head.into(), Vec::new()),
        Some(Mishap::Silence) => {
            drop(state);
            return std::thread::sleep(Duration::from_secs(600));
        }
        None if to_storage => state.stored(&request, fault),
        None => state.answer(&request),
    };
    drop(state);
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
    match fault {
        _ if request.method == "HEAD" => body.clear(),
        Some(Fault::CutAfter(length) | Fault::StallAfter(length)) => body.truncate(length),
        Some(Fault::FlipByte) => body[100] ^= 1,
        _ => {}
    }
    // The client may have heard enough and hung up.
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
    if let Some(Fault::StallAfter(_)) = fault {
        std::thread::sleep(Duration::from_secs(600));
    }
}

impl State {
    fn answer(&self, request: &Request) -> (String, Vec<u8>) {
        let refuse = |status, code| (format!("{status} No\r\nx-error-code: {code}"), Vec::new());
        let redirect = |headers: String| (format!("307 Moved\r\n{headers}"), b"Redirecting".to_vec());
        let etag = |name: &str| self.etag.clone().unwrap_or_else(|| etag(name, &self.files[name]));
        if let Some(name) = request.path.strip_prefix("/api/resolve-cache/") {
            return (format!("200 OK\r\netag: W/\"{}\"", etag(name)), self.files[name].clone());
        }
        if request.path.starts_with(&format!("/api/models/{REPOSITORY}/revision/")) {
            let siblings: Vec<_> =
                self.files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
            return (
                "200 OK".into(),
                serde_json::json!({"sha": COMMIT, "siblings": siblings}).to_string().into(),
            );
        }
        if request.path.starts_with("/tiny/") {
            return redirect(format!("location: /owner{}", request.path));
        }
        let Some(rest) = request.path.strip_prefix(&format!("/{REPOSITORY}/resolve/")) else {
            return refuse(401, "RepoNotFound");
        };
        let (revision, name) = rest.split_once('/').unwrap();
        if self.gated && request.authorization.as_deref() != Some("Bearer secret") {
            return refuse(403, "GatedRepo");
        }
        if !["main", "refs%2Fpr%2F1", COMMIT].contains(&revision) {
            return refuse(404, "RevisionNotFound");
        }
        let Some(content) = self.files.get(name) else { return refuse(404, "EntryNotFound") };
        let target = if name.ends_with(".safetensors") {
            let etag = etag(name);
            let size = content.len();
            format!("{}/{name}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}", self.storage)
        } else {
            format!("/api/resolve-cache/{name}")
        };
        redirect(format!("x-repo-commit: {COMMIT}\r\nlocation: {target}"))
    }

    fn stored(&self, request: &Request, fault: Option<Fault>) -> (String, Vec<u8>) {
        let content = &self.files[&request.path[1..]];
        match (request.offset, fault) {
            (_, Some(Fault::Unavailable)) => ("503 Unavailable".into(), Vec::new()),
            (_, Some(Fault::Forbidden)) => ("403 Forbidden".into(), Vec::new()),
            (None, _) | (_, Some(Fault::IgnoreRange)) => ("200 OK".into(), content.clone()),
            (Some(offset), _) => {
                let range = format!("bytes {offset}-{}/{}", content.len() - 1, content.len());
                (format!("206 Partial\r\ncontent-range: {range}"), content[offset..].into())
            }
        }
    }
}
