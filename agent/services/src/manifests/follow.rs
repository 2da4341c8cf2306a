//! Following files as they change.
//!
//! Polling works on every file system and through every kind of replacement. No system tells when a writer is done,
//! and half a YAML file is often valid, so a new state must hold still first: the longer, the more it takes away.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::{
    files::{Stamp, scan, unreadable},
    text::{parse, read_text},
};
use crate::{
    Error, Options,
    decode::Decoder,
    record::{Message, Update},
};

const POLL: Duration = Duration::from_millis(100);
const HOLD_FEWER_OBJECTS: Duration = Duration::from_millis(500);
/// `kubectl get > file` leaves the file empty for as long as the request takes.
const HOLD_NO_OBJECTS: Duration = Duration::from_secs(2);

/// Starts a thread that lives until the receiver is dropped.
pub fn follow(root: PathBuf, options: Arc<Options>, outbox: mpsc::Sender<Message>) -> Result<(), Error> {
    let metadata = fs::metadata(&root).map_err(unreadable(&root))?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(unreadable(&root)(io::Error::other("it is neither a regular file nor a folder")));
    }
    let follower = Follower { root: root.clone(), decoder: Decoder::new(options), files: BTreeMap::new() };
    let thread = thread::Builder::new().name("manifests".to_owned()).spawn(move || follower.run(&outbox));
    thread.map(drop).map_err(unreadable(&root))
}

struct Follower {
    root: PathBuf,
    decoder: Decoder,
    files: BTreeMap<PathBuf, File>,
}

#[derive(Default)]
struct File {
    /// The last good state.
    objects: Vec<Update>,
    /// As last seen; `None` if it is gone.
    stamp: Option<Stamp>,
    progress: Progress,
}

#[derive(Default)]
enum Progress {
    #[default]
    Settled,
    Changed(Instant),
    /// Read, and to take effect at this time unless the file changes again.
    Held(Instant, Vec<Update>),
}

impl Follower {
    fn run(mut self, outbox: &mpsc::Sender<Message>) {
        // With no good state to keep, an empty or partial view would take Services out of a running datapath.
        if let Err(error) = self.load() {
            _ = outbox.blocking_send(Message::Fatal(Box::new(error)));
            return;
        }
        let (mut changed, mut unreadable) = (true, false);
        while !outbox.is_closed() {
            if changed {
                _ = outbox.blocking_send(Message::Everything(self.everything()));
            }
            thread::sleep(POLL);
            let outcome = self.poll();
            if let (Err(error), false) = (&outcome, unreadable) {
                tracing::warn!("{error}; keeping the last good state");
            }
            unreadable = outcome.is_err();
            changed = outcome.unwrap_or(false);
        }
    }

    fn load(&mut self) -> Result<(), Error> {
        for (path, stamp) in scan(&self.root)? {
            let objects = read(&path, &mut self.decoder)?;
            self.files.insert(path, File { objects, stamp: Some(stamp), progress: Progress::Settled });
        }
        if self.files.values().all(|file| file.objects.is_empty()) {
            tracing::warn!(path = %self.root.display(), "the manifests hold no Service, EndpointSlice or Node yet");
        }
        Ok(())
    }

    /// Tells whether any file's objects were replaced.
    fn poll(&mut self) -> Result<bool, Error> {
        let found = scan(&self.root)?;
        for path in found.keys() {
            if !self.files.contains_key(path) {
                self.files.insert(path.clone(), File::default());
            }
        }
        let mut changed = false;
        for (path, file) in &mut self.files {
            changed |= file.advance(path, found.get(path).copied(), &mut self.decoder);
        }
        self.files.retain(|_, file| file.stamp.is_some() || !matches!(file.progress, Progress::Settled));
        Ok(changed)
    }

    fn everything(&self) -> Vec<Update> {
        let mut homes = HashMap::new();
        for (path, file) in &self.files {
            for object in &file.objects {
                // A file that is on its way out may still hold what has just moved to another.
                if let (Progress::Settled, Some(earlier)) =
                    (&file.progress, homes.insert((object.feed, &object.key), path))
                    && self.files.get(earlier).is_some_and(|file| matches!(file.progress, Progress::Settled))
                {
                    let (kind, name, earlier, later) =
                        (object.feed.kind(), &*object.key, earlier.display(), path.display());
                    tracing::warn!(kind, name, %earlier, %later, "an object is defined twice; the later one counts");
                }
            }
        }
        self.files.values().flat_map(|file| &file.objects).cloned().collect()
    }
}

impl File {
    /// Tells whether the objects were replaced.
    fn advance(&mut self, path: &Path, stamp: Option<Stamp>, decoder: &mut Decoder) -> bool {
        if stamp != self.stamp {
            (self.stamp, self.progress) = (stamp, Progress::Changed(Instant::now()));
            return false;
        }
        if let Progress::Changed(since) = self.progress {
            let outcome = if stamp.is_some() { read(path, decoder) } else { Ok(Vec::new()) };
            if fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|now| Stamp::of(&now)) != stamp {
                return false;
            }
            self.progress = match outcome {
                Ok(mut objects) => Progress::Held(since + self.compare(&mut objects), objects),
                Err(error) => {
                    tracing::warn!("{error}; keeping the file's last good state");
                    Progress::Settled
                }
            };
        }
        match &mut self.progress {
            Progress::Held(until, objects) if *until <= Instant::now() => {
                self.objects = std::mem::take(objects);
                self.progress = Progress::Settled;
                true
            }
            _ => false,
        }
    }

    /// How long to hold `objects` back. The unchanged among them go back to sharing the view's memory.
    fn compare(&self, objects: &mut [Update]) -> Duration {
        let mut old: HashMap<_, _> = self.objects.iter().map(|old| ((old.feed, old.key.clone()), old)).collect();
        for new in objects.iter_mut() {
            if let Some(same) = old.remove(&(new.feed, new.key.clone())).filter(|old| old.record == new.record) {
                new.clone_from(same);
            }
        }
        match (old.is_empty(), objects.is_empty()) {
            (true, _) => Duration::ZERO,
            (false, false) => HOLD_FEWER_OBJECTS,
            (false, true) => HOLD_NO_OBJECTS,
        }
    }
}

fn read(path: &Path, decoder: &mut Decoder) -> Result<Vec<Update>, Error> {
    parse(path, &read_text(path).map_err(unreadable(path))?, decoder)
}
