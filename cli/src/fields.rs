//! Prints a command's result, as JSON or as a line for each value.

use std::io::{self, Write};

use serde_json::Value;

pub fn print(fields: &Value, as_json: bool) -> io::Result<()> {
    let text = if as_json {
        format!("{fields:#}\n")
    } else {
        lines(fields)
    };
    io::stdout().write_all(text.as_bytes())
}

fn lines(fields: &Value) -> String {
    let mut text = String::new();
    for (name, value) in fields.as_object().into_iter().flatten() {
        let items = match value {
            Value::Array(items) if items.is_empty() => &[Value::Null],
            Value::Array(items) => items.as_slice(),
            value => std::slice::from_ref(value),
        };
        for item in items {
            text += &format!("{:<16} {}\n", name.replace('_', "-"), inline(item));
        }
    }
    text
}

fn inline(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::String(text) => text.clone(),
        Value::Object(fields) => {
            let parts = fields.iter().map(|(name, value)| match value {
                Value::Object(_) => format!("{}=({})", name.replace('_', "-"), inline(value)),
                _ => format!("{}={}", name.replace('_', "-"), inline(value)),
            });
            parts.collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

/// Prints the result of an action that cannot be undone. The status must say that it happened, so a
/// failure to print is only reported.
pub fn print_outcome(mut fields: Value, as_json: bool) {
    if as_json {
        fields["version"] = 1.into();
    }
    if let Err(error) = print(&fields, as_json) {
        crate::log::note(&format!(
            "it is done, but its report cannot be printed: {error}"
        ));
    }
}
