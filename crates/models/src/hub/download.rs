//! Downloads one blob, going on from whatever an earlier try left.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result};
use sha2::{Digest, Sha256};

use super::cache::unwritable;
use super::client::{Client, Metadata};
use super::id::is_hex;
use super::retry::Failure;

const BUFFER_BYTES: usize = 1 << 18;

struct Download<'a> {
    client: &'a Client<'a>,
    name: &'a str,
    metadata: &'a Metadata,
    on_progress: &'a dyn Fn(u64),
    path: PathBuf,
    partial: File,
    done: u64,
}

/// Makes `blob` hold the file `name`. The caller holds the blob's lock.
pub fn download(
    client: &Client,
    name: &str,
    metadata: &Metadata,
    blob: &Path,
    on_progress: &dyn Fn(u64),
) -> Result<()> {
    if blob.metadata().is_ok_and(|blob| blob.len() == metadata.size) {
        return Ok(());
    }
    let path = blob.with_added_extension("incomplete");
    let failed = |error| unwritable(&path, error);
    let partial = File::options().create(true).append(true).open(&path).map_err(failed)?;
    let done = partial.metadata().map_err(failed)?.len();
    let mut download = Download { client, name, metadata, on_progress, path: path.clone(), partial, done };
    let mut intact = download.complete()?;
    if !intact && done > 0 {
        // The fault may lie in what an earlier run left.
        download.restart()?;
        intact = download.complete()?;
    }
    if !intact {
        fs::remove_file(&path).map_err(failed)?;
        return Err(Error::system(format!(
            "{name} arrived damaged: its size or SHA-256 is not what the hub gave; try again, and \
             check any proxy"
        )));
    }
    download.partial.sync_data().and_then(|()| fs::rename(&path, blob)).map_err(failed)
}

impl Download<'_> {
    /// Fetches what is missing, and tells whether the whole is right.
    fn complete(&mut self) -> Result<bool> {
        let mut failures = 0;
        let mut furthest = self.done;
        while self.done < self.metadata.size {
            let Err(failure) = self.transfer() else { break };
            if self.done > furthest {
                (failures, furthest) = (0, self.done);
            }
            self.client.wait_after(failure, failures)?;
            failures += 1;
        }
        Ok(self.done == self.metadata.size && self.hash_matches()?)
    }

    fn transfer(&mut self) -> Result<(), Failure> {
        let size = self.metadata.size;
        let (start, body) = self.client.content(&self.metadata.commit, self.name, self.done)?;
        if start != self.done {
            self.restart().map_err(Failure::Lasting)?;
        }
        // One byte too many is enough to show that a body is too long.
        let mut body = body.into_reader().take((size - self.done).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        (self.on_progress)(self.done);
        let reason = loop {
            match body.read(&mut buffer) {
                Ok(0) | Err(_) if self.done >= size => return Ok(()),
                Ok(0) => break "the connection closed".into(),
                Err(error) => break error.to_string(),
                Ok(count) => {
                    let written = self.partial.write_all(&buffer[..count]);
                    written.map_err(|error| Failure::Lasting(unwritable(&self.path, error)))?;
                    self.done += count as u64;
                    (self.on_progress)(self.done.min(size));
                }
            }
        };
        Err(Failure::passing(Error::system(format!(
            "the download of {} stopped at {} of {size} bytes ({reason}); run again to resume it",
            self.name, self.done
        ))))
    }

    fn restart(&mut self) -> Result<()> {
        self.done = 0;
        self.partial.set_len(0).map_err(|error| unwritable(&self.path, error))
    }

    /// Only large files have their SHA-256 as their etag.
    fn hash_matches(&self) -> Result<bool> {
        if !is_hex(&self.metadata.etag, 64) {
            return Ok(true);
        }
        let mut hasher = Sha256::new();
        File::open(&self.path)
            .and_then(|file| io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, file), &mut hasher))
            .map_err(|error| Error::file("read", &self.path, error))?;
        Ok(format!("{:x}", hasher.finalize()).eq_ignore_ascii_case(&self.metadata.etag))
    }
}
