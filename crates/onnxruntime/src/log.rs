//! The session's log.

use std::fmt::Display;

use ort_sys::{OrtLogger, OrtLoggingLevel};

use crate::api::{Api, c_string};

#[derive(Clone, Copy)]
pub struct Log {
    api: Api,
    logger: *const OrtLogger,
}

// SAFETY: ONNX Runtime's loggers take messages from any thread.
unsafe impl Send for Log {}
// SAFETY: as for `Send`.
unsafe impl Sync for Log {}

impl Log {
    /// # Safety
    /// `logger` lives for as long as anything is logged. A session's does, if nothing is logged in a destructor.
    pub unsafe fn new(api: Api, logger: *const OrtLogger) -> Self {
        Self { api, logger }
    }

    pub fn info(self, message: impl Display) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, message);
    }

    /// Shown by default.
    pub fn warn(self, message: impl Display) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, message);
    }

    fn write(self, level: OrtLoggingLevel, message: impl Display) {
        let message = c_string(&message.to_string());
        let (file, line, function) = (c"anekit".as_ptr(), 0, crate::NAME.as_ptr());
        // SAFETY: the logger is alive, and the texts are copied.
        let status = unsafe {
            (self.api.Logger_LogMessage)(self.logger, level, message.as_ptr(), file, line, function)
        };
        // There is nowhere to tell that the log has failed.
        let _ = self.api.check(status);
    }
}
