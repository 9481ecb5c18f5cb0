//! Generating text and embedding it.

use std::ffi::{c_char, c_int, c_void};
use std::ops::ControlFlow;

use anekit_mil::{ensure, invalid};
use anekit_runtime::Event;
use anekit_tasks::internal::ByName;
use anekit_tasks::{self as tasks, Embedder, Embedding, Finish, GenerateOptions, Generation, Prompt};

use crate::arguments::{array, check_array, place, text};
use crate::model::{Handle, Loaded, wrong_kind};
use crate::options::{Listener, Options, Snapshot};
use crate::status::{ANEKIT_ERROR_CAPACITY, Failure, Outcome, Status, cancelled, judged, status_of};

/// Embedding looks whether it is cancelled after so many texts.
const TEXTS_AT_ONCE: usize = 64;

/// One turn of a conversation.
#[repr(C)]
pub struct Message {
    /// "system", "user" or "assistant". Null in a lone message makes its content a text to continue as it is.
    pub role: *const c_char,
    pub content: *const c_char,
}

/// Why a generation ended.
pub type FinishCode = i32;

/// The model ended its text, or the text reached a "stop".
pub const ANEKIT_FINISH_END: FinishCode = 1;
/// It was cut at "max_tokens".
pub const ANEKIT_FINISH_MAX_TOKENS: FinishCode = 2;
/// It was cut because the context is full.
pub const ANEKIT_FINISH_CONTEXT: FinishCode = 3;

/// Is given more of the text: `size` bytes of whole characters, and then a NUL. Any result but 0 cancels the call.
pub type TextCallback =
    Option<unsafe extern "C" fn(text: *const c_char, size: usize, context: *mut c_void) -> c_int>;

unsafe fn prompt(messages: &[Message]) -> Outcome<Prompt> {
    ensure!(!messages.is_empty(), "there are no messages; give at least one");
    let mut turns = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        // SAFETY: the caller vouches for it.
        let content = unsafe { text(message.content, format_args!("messages[{index}].content")) }?;
        if messages.len() == 1 && message.role.is_null() {
            return Ok(Prompt::raw(content));
        }
        // SAFETY: the caller vouches for it.
        let role = unsafe { text(message.role, format_args!("messages[{index}].role")) }?;
        turns.push(tasks::Message::new(role, content));
    }
    Ok(Prompt::chat(turns))
}

/// Answers a conversation, and gives the text to `on_text` as it comes. What it shares with an earlier call is not read again.
///
/// `options`, `context` and `finish` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_generate(
    model: *mut Handle,
    messages: *const Message,
    count: usize,
    options: *const Options,
    on_text: TextCallback,
    context: *mut c_void,
    finish: *mut FinishCode,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe {
        let model = Handle::share(model)?;
        let prompt = prompt(array(messages, count, "messages")?)?;
        let options = Snapshot::for_call(
            options,
            "anekit_generate",
            &[GenerateOptions::NAMES, Prompt::NAMES].concat(),
        )?;
        let on_text = on_text.ok_or_else(|| invalid!("`on_text` is null"))?;
        let generation = generate(&model, prompt, &options, |piece| {
            let ended = [piece.as_bytes(), &[0]].concat();
            on_text(ended.as_ptr().cast(), piece.len(), context) != 0
        })?;
        if !finish.is_null() {
            place(finish, "finish")?.write(match generation.finish {
                Finish::MaxTokens => ANEKIT_FINISH_MAX_TOKENS,
                Finish::Context => ANEKIT_FINISH_CONTEXT,
                _ => ANEKIT_FINISH_END,
            });
        }
        judged(&generation.warnings)
    })
}

/// `stops_at` is given each piece of the text, until it says true.
fn generate(
    model: &Handle,
    prompt: Prompt,
    options: &Snapshot,
    stops_at: impl Fn(&str) -> bool,
) -> Outcome<Generation> {
    let prompt = options.apply(prompt)?;
    let settings = options.apply(GenerateOptions::new().cancel_on(options.is_cancelled.clone()))?;
    let mut is_stopped = false;
    let pass_on = |piece: &str| {
        is_stopped = is_stopped || stops_at(piece);
        if is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let generation = model.with(|loaded| match loaded {
        Loaded::Language(model) => Ok(model.stream(&prompt, &settings, pass_on)?),
        _ => Err(wrong_kind("anekit_generate", "ANEKIT_LANGUAGE_MODEL")),
    })?;
    if is_stopped || generation.finish == Finish::Stopped { Err(cancelled()) } else { Ok(generation) }
}

/// Gives the length of an embedder's vectors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_dimensions(model: *mut Handle, dimensions: *mut usize) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe {
        let length = Handle::share(model)?
            .dimensions
            .ok_or_else(|| wrong_kind("anekit_dimensions", "ANEKIT_EMBEDDER"))?;
        place(dimensions, "dimensions")?.write(length);
        Ok(())
    })
}

/// Writes the vectors of `count` texts one after another into `vectors`, which has room for `capacity` floats.
///
/// A text that is too long for the model is cut, with a note. `options` is only for cancelling, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_embed(
    model: *mut Handle,
    texts: *const *const c_char,
    count: usize,
    options: *const Options,
    vectors: *mut f32,
    capacity: usize,
) -> Status {
    // SAFETY: the caller vouches for its pointers, and `embed` for the capacity.
    status_of(|| unsafe {
        let model = Handle::share(model)?;
        let options = Snapshot::for_call(options, "anekit_embed", &[])?;
        check_array(vectors, capacity, "vectors")?;
        let mut read = Vec::new();
        for (index, &pointer) in array(texts, count, "texts")?.iter().enumerate() {
            read.push(text(pointer, format_args!("texts[{index}]"))?);
        }
        let embeddings = model.with(|loaded| match loaded {
            Loaded::Embedder(embedder) => embed(embedder, &read, capacity, &options, model.listener),
            _ => Err(wrong_kind("anekit_embed", "ANEKIT_EMBEDDER")),
        })?;
        for (index, &number) in embeddings.iter().flat_map(|embedding| &embedding.vector).enumerate() {
            vectors.add(index).write(number);
        }
        let mut warnings: Vec<_> = embeddings.into_iter().flat_map(|embedding| embedding.warnings).collect();
        warnings.sort();
        warnings.dedup();
        judged(&warnings)
    })
}

fn embed(
    embedder: &mut Embedder,
    texts: &[&str],
    capacity: usize,
    options: &Snapshot,
    listener: Option<Listener>,
) -> Outcome<Vec<Embedding>> {
    let count = texts.len();
    let needed = count * embedder.dimensions();
    if needed > capacity {
        let message =
            format!("the vectors take {needed} floats, but `capacity` is {capacity}; give more room");
        return Err(Failure { status: ANEKIT_ERROR_CAPACITY, message });
    }
    // Texts of about one length need the least padding together.
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_key(|&index| texts[index].len());
    let mut embeddings = Vec::new();
    for indices in order.chunks(TEXTS_AT_ONCE) {
        options.check_cancelled()?;
        let some: Vec<_> = indices.iter().map(|&index| texts[index]).collect();
        embeddings.extend(indices.iter().zip(embedder.embed(&some)?));
    }
    embeddings.sort_by_key(|(index, _)| **index);

    let cut = embeddings.iter().filter(|(_, embedding)| embedding.truncated).count();
    if cut > 0
        && let Some(listener) = listener
    {
        let most = embedder.max_tokens();
        listener
            .tell(Event::Note(&format!("{cut} of the {count} texts are cut at the model's {most} tokens")));
    }
    Ok(embeddings.into_iter().map(|(_, embedding)| embedding).collect())
}
