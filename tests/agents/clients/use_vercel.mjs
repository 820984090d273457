// Asks through Vercel's AI SDK, and prints the answers as JSON. The argument names the provider.
import { readFileSync } from "node:fs";
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = { openai, "openai.chat": openai.chat, anthropic }[process.argv[2]]("local");
const read_file = tool({
  description: "Read a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFileSync(path, "utf8"),
});
const options = { model, tools: { read_file }, stopWhen: stepCountIs(4) };

const messages = [{ role: "user", content: process.env.TASK }];
const first = await generateText({ ...options, messages });
messages.push(...first.response.messages, { role: "user", content: "What was the port number?" });
const second = streamText({ ...options, messages });
const output = Output.object({ schema: z.object({ port: z.number().int() }) });
const answers = { tool: first.text, "second turn": await second.text };
answers.structured = (await generateText({ model, output, prompt: "The port is 7431. Give it as JSON." })).output;
console.log(JSON.stringify(answers));
