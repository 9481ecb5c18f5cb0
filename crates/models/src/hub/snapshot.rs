//! Decides which of a model's files are needed, and fetches those that the cache lacks.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anekit_mil::{Context, Error, Result, ensure, invalid};

use super::cache::{Cache, Knowledge};
use super::client::{Answer, Client, Listing, Metadata};
use super::download::download;
use super::id::ModelId;
use super::settings::Settings;
use super::{Event, gguf};
use crate::checkpoint::{CONFIG_FILE, SHARD_INDEX, SINGLE_FILE, shard_names};
use crate::decoder::Config;
use crate::json::{Keys, name_list};
use crate::text::{TEXT_FILES, TOKENIZER_FILE};
use crate::{Wanted, encoder, mlx, speech};

/// The folder of a snapshot that holds all that we read of a model, or the GGUF file that its id names.
pub fn obtain(
    id: &ModelId,
    wanted: Wanted,
    settings: &Settings,
    on_event: &dyn Fn(Event),
) -> Result<PathBuf> {
    let cache = &Cache::new(&settings.cache, &id.repository);
    let connect = || {
        if settings.offline {
            return Err(Error::system(format!(
                "HF_HUB_OFFLINE is set, and {} lacks files of {id}; unset it to download them",
                settings.cache.display()
            )));
        }
        Ok(Fetcher { client: Client::new(id, settings, on_event)?, cache, on_event })
    };
    if let Some(tag) = &id.tag {
        return cached_gguf(cache, id, tag).map_or_else(|| connect()?.gguf(id, tag), Ok);
    }
    let Some(commit) = cache.commit(&id.revision).filter(|commit| has_essentials(cache, commit)) else {
        return Ok(cache.snapshot(&connect()?.model(id, wanted)?));
    };
    // The cache may not say whether the optional files exist: another tool filled it, or a mirror did.
    let unknown = || unknown_small_files(cache, &commit, wanted);
    let ask_once = |mut fetcher: Fetcher| {
        // There is a model to go on with, which is not worth holding up.
        fetcher.client.retries = 0;
        fetcher.small_files(&commit, wanted)
    };
    if !unknown().is_empty()
        && let Err(error) = connect().and_then(ask_once)
    {
        let reason = if settings.offline { "HF_HUB_OFFLINE is set".into() } else { error.to_string() };
        let files = name_list(unknown());
        on_event(Event::Note(&format!("using the cached {id} without {files}, which it may have: {reason}")));
    }
    Ok(cache.snapshot(&commit))
}

fn cached_gguf(cache: &Cache, id: &ModelId, tag: &str) -> Option<PathBuf> {
    let commit = cache.commit(&id.revision)?;
    let parts = gguf::choose(id, tag, &cache.files(&commit)).ok().filter(|parts| gguf::is_whole(parts))?;
    Some(cache.snapshot(&commit).join(&parts[0]))
}

/// The optional files of which the cache does not know whether they exist.
fn unknown_small_files(cache: &Cache, commit: &str, wanted: Wanted) -> Vec<String> {
    let files = TEXT_FILES
        .iter()
        .map(|&file| file.into())
        .chain(encoder::optional_files(&cache.snapshot(commit), wanted));
    files.filter(|file| cache.knowledge(commit, file) == Knowledge::Unknown).collect()
}

fn has_essentials(cache: &Cache, commit: &str) -> bool {
    let has = |file: &str| cache.knowledge(commit, file) == Knowledge::Present;
    let has_shards = || {
        let shards = shard_names(&cache.snapshot(commit).join(SHARD_INDEX));
        shards.is_ok_and(|shards| shards.iter().all(|shard| has(shard)))
    };
    has(CONFIG_FILE) && has(TOKENIZER_FILE) && (has(SINGLE_FILE) || has_shards())
}

struct Fetcher<'a> {
    client: Client<'a>,
    cache: &'a Cache,
    on_event: &'a dyn Fn(Event),
}

impl Fetcher<'_> {
    /// Fetches the small files first, so that a model we cannot run costs little. Returns the commit.
    fn model(&self, id: &ModelId, wanted: Wanted) -> Result<String> {
        let Answer::Found(config) = self.client.metadata(&id.revision, CONFIG_FILE)? else {
            return Err(self.advice_for_gguf(id).unwrap_or_else(|| self.client.unknown_model()));
        };
        // The other files come from the same commit, even if the branch moves meanwhile.
        let commit = &config.commit;
        let folder = self.cache.snapshot(&config.commit);
        self.store(commit, CONFIG_FILE, &config)?;
        self.cache.set_commit(&id.revision, commit)?;
        let keys = Keys::read(&folder.join(CONFIG_FILE))?;
        wanted.refuse_unknown_family(&folder).at(|| id)?;
        mlx::Quantisation::of(&keys).at(|| id)?;
        if encoder::Family::of(&keys).is_some() {
            encoder::Config::from_keys(keys).at(|| id)?;
        } else if speech::Config::is_named_by(&keys) {
            speech::Config::from_keys(keys).at(|| id)?;
        } else {
            Config::from_keys(keys, &mut Vec::new()).at(|| id)?;
        }

        self.small_files(commit, wanted)?;
        let lacks = |what: &str| {
            self.advice_for_gguf(id).unwrap_or_else(|| {
                invalid!("{id} has no {what}; load it with transformers, and name the folder that `save_pretrained` writes")
            })
        };
        if !folder.join(TOKENIZER_FILE).is_file() {
            return Err(lacks(TOKENIZER_FILE));
        }
        if !self.file(commit, SINGLE_FILE)? {
            if !self.file(commit, SHARD_INDEX)? {
                return Err(lacks("safetensors weights, and pytorch_model.bin is not supported"));
            }
            for shard in shard_names(&folder.join(SHARD_INDEX))? {
                ensure!(self.file(commit, &shard)?, "{id} lacks its shard {shard}; try another revision");
            }
        }
        Ok(config.commit)
    }

    /// Fetches the parts of the file that has the tag. Returns the first.
    fn gguf(&self, id: &ModelId, tag: &str) -> Result<PathBuf> {
        // Staying with the cached commit keeps the tags that were fetched before in use.
        let pinned = self.cache.commit(&id.revision);
        let Listing { commit, files } = self.client.listing(pinned.as_ref().unwrap_or(&id.revision))?;
        let parts = gguf::choose(id, tag, &files)?;
        self.cache.set_commit(&id.revision, &commit)?;
        for part in &parts {
            ensure!(self.file(&commit, part)?, "{id} lacks its file {part}; try another revision");
        }
        Ok(self.cache.snapshot(&commit).join(&parts[0]))
    }

    /// For a repository that has GGUF files in place of transformers'.
    fn advice_for_gguf(&self, id: &ModelId) -> Option<Error> {
        let files = self.client.listing(&id.revision).ok()?.files;
        gguf::has_models(&files).then(|| invalid!("{id} holds GGUF files; {}", gguf::advice(id, &files)))
    }

    /// In two rounds, since an encoder's list of modules names more files.
    fn small_files(&self, commit: &str, wanted: Wanted) -> Result<()> {
        let mut asked = BTreeSet::new();
        for _ in 0..2 {
            for file in unknown_small_files(self.cache, commit, wanted) {
                if asked.insert(file.clone()) {
                    self.file(commit, &file)?;
                }
            }
        }
        Ok(())
    }

    /// Brings a file into the snapshot, and tells whether the commit has it.
    fn file(&self, commit: &str, file: &str) -> Result<bool> {
        match self.cache.knowledge(commit, file) {
            Knowledge::Present => Ok(true),
            Knowledge::Absent => Ok(false),
            Knowledge::Unknown => match self.client.metadata(commit, file)? {
                Answer::Found(metadata) => self.store(commit, file, &metadata).map(|()| true),
                Answer::Absent => self.cache.mark_absent(commit, file).map(|()| false),
                Answer::NotFound => Ok(false),
            },
        }
    }

    fn store(&self, commit: &str, file: &str, metadata: &Metadata) -> Result<()> {
        let _lock = self.cache.lock(&metadata.etag, || {
            (self.on_event)(Event::Note(&format!("waiting for another process that is downloading {file}")));
        })?;
        let on_progress = |done| {
            if self.client.settings.progress {
                (self.on_event)(Event::Download { file, done, total: metadata.size });
            }
        };
        download(&self.client, file, metadata, &self.cache.blob(&metadata.etag)?, &on_progress)?;
        self.cache.link(commit, file, &metadata.etag)
    }
}
