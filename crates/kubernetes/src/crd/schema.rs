//! The parts of a schema that derive macros cannot write: CEL rules, and Kubernetes' own dialect.

use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sliceprof_core::ApiError;
use sliceprof_core::time::parse_duration;

/// The fields of a spec that may change after it is created.
const EDITABLE: [&str; 3] = ["stop", "suspend", "ttlSecondsAfterFinished"];

/// A duration such as 500ms, 2s or 1h30m.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend(
    "maxLength" = 32,
    "pattern" = r"^([0-9]+h)?([0-9]+m)?[0-9]+(\.[0-9]+)?(ms|s|m|h)$",
))]
pub struct Span(String);

pub fn duration(span: &Option<Span>) -> Result<Option<Duration>, ApiError> {
    span.as_ref().map(|Span(text)| parse_duration(text)).transpose()
}

/// Adds a CEL rule that the API server checks at admission.
pub fn require(schema: &mut Schema, rule: &str, message: &str) {
    let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert_with(|| json!([]));
    if let Value::Array(rules) = rules {
        rules.push(json!({"rule": rule, "message": message}));
    }
}

pub fn require_span(schema: &mut Schema, field: &str, least: &str, most: &str) {
    let span = format!("duration(self.{field})");
    let rule =
        format!("!has(self.{field}) || ({span} >= duration('{least}') && {span} <= duration('{most}'))");
    require(schema, &rule, &format!("{field} must be from {least} to {most}"));
}

/// The rules go on the parent: one on an optional field would not stop it from being added or removed.
pub fn freeze(schema: &mut Schema) {
    let fields =
        schema.get("properties").and_then(Value::as_object).into_iter().flat_map(|all| all.keys().cloned());
    for field in fields.filter(|field| !EDITABLE.contains(&field.as_str())).collect::<Vec<_>>() {
        let (new, old) = (format!("self.{field}"), format!("oldSelf.{field}"));
        let rule = format!("has({new}) ? has({old}) && {new} == {old} : !has({old})");
        require(schema, &rule, &format!("{field} cannot be changed; create another object"));
    }
}

pub fn conditions(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "items": generator.subschema_for::<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>(),
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    })
}

/// Leaves out what the API server would warn of, and makes `null` mean unset.
pub fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.retain(|key, value| match key.as_str() {
                "nullable" => false,
                "format" => !value.as_str().is_some_and(|format| format.starts_with("uint")),
                _ => !value.as_array().is_some_and(Vec::is_empty),
            });
            if let Some(Value::Array(choices)) = fields.get_mut("enum") {
                choices.retain(|choice| !choice.is_null());
            }
            if let Some(Value::String(text)) = fields.get_mut("description") {
                *text = text.replace('\n', " ");
            }
            fields.values_mut().for_each(tidy);
        }
        // k8s-openapi holds every bound as a float.
        Value::Number(number) if number.is_f64() => *value = json!(number.as_f64().map(|bound| bound as i64)),
        _ => {}
    }
}
