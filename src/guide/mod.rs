//! The working discipline that agents are taught, by `bus guide` and as a skill.

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum Language {
    #[default]
    En,
    Zh,
}

#[derive(Serialize)]
pub struct Guide {
    pub guide: &'static str,
}

impl Guide {
    pub fn new(language: Language) -> Self {
        Self { guide: [include_str!("en.md"), include_str!("zh.md")][language as usize] }
    }
}
