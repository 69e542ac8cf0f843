//! Takes the punctuation off a list: separators, quotes, brackets and YAML's dashes.

use super::{MAX_SERVERS, is_separator};
use crate::Error;
use crate::error::{ONLY_SERVERS, quoted};
use crate::server::is_bare_word;

/// Words with only white space between them.
pub(super) struct Run<'a> {
    pub words: Vec<&'a str>,
    pub place: Place,
    pub among_semicolons: bool,
}

/// What surrounds a run, which tells whether white space in it is likely to separate servers.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Plain,
    Quotes,
    ArrayItem,
    YamlItem,
}

/// Splits one text, line by line, since an array may span lines.
#[derive(Default)]
pub(super) struct Splitter {
    progress: Progress,
    has_strings: bool,
    /// Among the strings of an array, this would be a variable or `null`.
    unquoted_word: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Progress {
    #[default]
    Start,
    NoArray,
    InArray {
        closer: char,
    },
    AfterArray,
}

impl Splitter {
    /// Calls `read` with each run of a line that has no comment.
    pub fn split(
        &mut self,
        line: &str,
        mut read: impl FnMut(&Run) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (line, is_yaml_item) = strip_yaml(line.trim());
        let mut run = Run {
            words: Vec::new(),
            place: Place::Plain,
            among_semicolons: line.contains(';'),
        };
        let mut end_run = |run: &mut Run| {
            if !run.words.is_empty() {
                read(run)?;
            }
            run.words.clear();
            Ok::<(), Error>(())
        };
        let mut quote = None;
        let mut run_is_quoted = false;
        let mut rest = line;
        while let Some(next) = rest.chars().next() {
            let before = &line[..line.len() - rest.len()];
            let mut length = next.len_utf8();
            let closer = quote.or(self.array_closer());
            match next {
                _ if next.is_whitespace() => {}
                ';' if quote.is_none() && !before.ends_with(|c: char| !c.is_whitespace()) => {
                    return refuse(
                        "this ; could start a comment or separate servers; write # or a comma",
                    );
                }
                ',' | ';' => end_run(&mut run)?,
                _ if self.progress == Progress::AfterArray => {
                    return refuse(
                        "text follows the closing bracket; put all servers in one array",
                    );
                }
                _ if Some(next) == quote => {
                    quote = None;
                    self.check_after_string(&rest[length..])?;
                }
                _ if Some(next) == closer => {
                    end_run(&mut run)?;
                    self.progress = Progress::AfterArray;
                }
                '"' | '\'' if quote.is_none() => quote = Some(next),
                '[' | '(' if quote.is_none() && opens_array(rest) => {
                    end_run(&mut run)?;
                    self.open_array(next)?;
                }
                _ => {
                    length = word_length(rest, closer);
                    let word = &rest[..length];
                    if !run.words.is_empty() && run_is_quoted != quote.is_some() {
                        end_run(&mut run)?;
                        return refuse(format!("only some words are in quotes; {ONLY_SERVERS}"));
                    }
                    if run.words.len() == MAX_SERVERS {
                        return refuse(format!("a list is limited to {MAX_SERVERS} servers"));
                    }
                    run_is_quoted = quote.is_some();
                    self.note_word(word, run_is_quoted)?;
                    run.words.push(word);
                    run.place = match self.array_closer() {
                        Some(_) => Place::ArrayItem,
                        None if is_yaml_item => Place::YamlItem,
                        None if run_is_quoted => Place::Quotes,
                        None => Place::Plain,
                    };
                }
            }
            rest = &rest[length..];
        }
        match quote {
            Some(quote) => refuse(format!("the closing {quote} is missing on this line")),
            None => end_run(&mut run),
        }
    }

    /// Refuses an array that was cut short, which may have lost servers.
    pub fn finish(self) -> Result<(), Error> {
        match self.array_closer() {
            Some(closer) => refuse(format!("the list's closing {closer} is missing")),
            None => Ok(()),
        }
    }

    fn array_closer(&self) -> Option<char> {
        match self.progress {
            Progress::InArray { closer } => Some(closer),
            _ => None,
        }
    }

    fn open_array(&mut self, opener: char) -> Result<(), Error> {
        if self.progress != Progress::Start {
            return refuse(format!(
                "{opener} may only enclose the whole list; {ONLY_SERVERS}"
            ));
        }
        let closer = if opener == '[' { ']' } else { ')' };
        self.progress = Progress::InArray { closer };
        Ok(())
    }

    fn check_after_string(&self, rest: &str) -> Result<(), Error> {
        match rest.chars().next() {
            Some(c) if !is_separator(c) && c != ';' && Some(c) != self.array_closer() => {
                refuse(format!("{c:?} follows a closing quote; {ONLY_SERVERS}"))
            }
            _ => Ok(()),
        }
    }

    fn note_word(&mut self, word: &str, is_quoted: bool) -> Result<(), Error> {
        if is_quoted && word.contains('\\') {
            return refuse("escapes in quotes are not read; write the character without \\");
        }
        if self.array_closer().is_none() {
            self.progress = Progress::NoArray;
            return Ok(());
        }
        self.has_strings |= is_quoted;
        if !is_quoted && is_bare_word(word) {
            self.unquoted_word.get_or_insert_with(|| quoted(word));
        }
        match &self.unquoted_word {
            Some(word) if self.has_strings => refuse(format!(
                "{word} has no quotes, unlike other items; write each server as \"HOST:PORT\""
            )),
            _ => Ok(()),
        }
    }
}

fn refuse(problem: impl Into<String>) -> Result<(), Error> {
    Err(Error::new(problem))
}

/// The line without YAML's markers, and whether it is an item of a sequence.
fn strip_yaml(line: &str) -> (&str, bool) {
    match line.strip_prefix('-') {
        Some("--") => ("", false),
        Some(item) if item.starts_with(char::is_whitespace) => (item.trim_start(), true),
        _ => (line, false),
    }
}

/// Tells an array's bracket from that of an IPv6 address or of a heading like `[cache]`.
fn opens_array(text: &str) -> bool {
    let Some(inside) = text.strip_prefix('[') else {
        return true;
    };
    let end = inside.find(|c| is_separator(c) || matches!(c, '[' | ']' | '"' | '\''));
    let (first, after) = inside.split_at(end.unwrap_or(inside.len()));
    let is_ipv6 = first.contains("::") || first.matches(':').count() > 5;
    let is_heading = !first.is_empty() && is_bare_word(first) && after.starts_with(']');
    !is_ipv6 && !is_heading
}

/// The length of the word that starts `text`: at least one character. Separators between a
/// balancer's parentheses, and the `]` of an IPv6 address, are part of it.
fn word_length(text: &str, closer: Option<char>) -> usize {
    let (mut in_parentheses, mut in_brackets) = (false, false);
    for (index, c) in text.char_indices() {
        let closes_own = (c == ')' && in_parentheses) || (c == ']' && in_brackets);
        let separates = !in_parentheses && (is_separator(c) || c == ';');
        if index > 0 && (separates || (Some(c) == closer && !closes_own)) {
            return index;
        }
        in_parentheses = c == '(' || (in_parentheses && c != ')');
        in_brackets = c == '[' || (in_brackets && c != ']');
    }
    text.len()
}
