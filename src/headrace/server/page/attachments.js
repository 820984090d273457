// The images that go with the next message, as data URLs. They are picked, pasted or dropped.

import { $, element } from "./common.js";

export const picture = (src) => element("img", { src, alt: "An attached image" });

export function attach(...urls) {
  for (const url of urls) {
    const button = element("button", { type: "button", className: "quiet", ariaLabel: "Remove this image" }, picture(url));
    button.onclick = () => button.remove();
    $("attached").append(button);
  }
}

export function takeAttached() {
  const urls = [...$("attached").querySelectorAll("img")].map(({ src }) => src);
  $("attached").replaceChildren();
  return urls;
}

/** Returns whether any of the files is an image that the model can be shown. */
function attachFiles(files) {
  const images = $("attach").hidden ? [] : [...files].filter(({ type }) => type.startsWith("image/"));
  const read = (file) =>
    new Promise((resolve) => Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result) }).readAsDataURL(file));
  Promise.all(images.map(read)).then((urls) => attach(...urls));
  return images.length > 0;
}

$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attachFiles(target.files);
  target.value = "";
};
$("text").onpaste = (event) => void (attachFiles(event.clipboardData.files) && event.preventDefault());
$("text").ondrop = (event) => void (attachFiles(event.dataTransfer.files) && event.preventDefault());
